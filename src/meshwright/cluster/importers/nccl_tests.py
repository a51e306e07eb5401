"""The table that one run of nccl-tests prints: how long one collective took at each size, and on which ranks."""

import math
import re
from dataclasses import dataclass

from meshwright.errors import InputError

Lines = list[tuple[str, str]]
"""Each after its place, for a message."""
SMALL_BYTES, LARGE_BYTES = 2**13, 2**27
RANK = re.compile(
    r"#?\s*Rank\s+(\d{1,7})\s+(?:Group\s+(\d+)\s+)?Pid\s+\d+\s+on\s+(\S+)\s+device\s+\d+\s+\[\S*\]\s*(.*)"
)
HEADER = re.compile(r"#?\s*size\s+count\s")
_ROW = re.compile(r"\d+\s+\d+(?:\s|$)")
PROGRAM = re.compile(r"#?\s*Collective test starting:\s*(\w+)")
_FAILED = re.compile(r"#?\s*Out of bounds values\s*:\s*[1-9]")
_VERDICTS = ("#wrong", "error")
_PROGRAMS = ("all_reduce_perf", "all_gather_perf", "reduce_scatter_perf")
_WHAT_WORKS = f"Give the whole output of a run of {', '.join(_PROGRAMS[:-1])} or {_PROGRAMS[-1]}."


@dataclass(frozen=True)
class Row:
    size: int
    time_s: float
    algorithm_bandwidth: float
    bus_bandwidth: float
    redop: str | None
    """None where the table has no such column."""
    checked: tuple[bool, ...]
    """Whether the results were validated: out of place, and in place."""


@dataclass(frozen=True)
class Benchmark:
    origin: str
    all_reduce: bool
    """Otherwise an all-gather or a reduce-scatter, which is half of one."""
    ranks: int
    hosts: int | None
    """None unless every rank is listed."""
    card: str | None
    rows: tuple[Row, ...]
    notes: tuple[str, ...]


def parse_run(lines: Lines, origin: str, is_alone: bool) -> Benchmark:
    """A run that `is_alone` in its file was chosen by the user, and is given the benefit of a doubt."""
    host_of: dict[int, str] = {}
    columns, rows, notes = list[str](), list[Row](), list[str]()
    card = program = None
    for place, line in lines:
        if rank := RANK.match(line):
            if (rank[2] or "0") != "0":
                raise InputError(f"{place}: the ranks are split into groups. Run without NCCL_TESTS_SPLIT.")
            host_of[int(rank[1])], card = rank[3], " ".join(rank[4].split())[:100]
        elif named := PROGRAM.match(line):
            if (program := named[1].removesuffix("_mpi")) not in _PROGRAMS:
                raise InputError(f"{place}: {program[:60]} is not a collective that training waits for. {_WHAT_WORKS}")
        elif HEADER.match(line):
            columns = line.lstrip("#").replace("cputime", "time").split()
        elif _FAILED.match(line):
            raise InputError(f"{place}: the run computed wrong values. Mend the cluster and run it again.")
        elif columns and _ROW.match(line):
            if "NCCL " in line:
                notes.append(f"skipped {place}, which NCCL's own log interrupts")
            else:
                rows += _row(line, columns, place)
    if not rows:
        raise InputError(f"{origin} has no results under a header `# size count ...`. {_WHAT_WORKS}")

    best = max(rows, key=lambda row: row.algorithm_bandwidth)
    all_reduce, ranks = _collective(best, max(host_of, default=-1) + 1, origin)
    if not host_of:
        notes.append(f"assumed: {ranks} ranks, from the ratio of busbw to algbw, as there are no Rank lines")
    if not program and (look_alike := _look_alike(best, all_reduce, ranks, origin)):
        doubt = f"{look_alike} prints the same table"
        if not is_alone:
            raise InputError(
                f"{origin} does not name its collective, and {doubt}. If it is not that, give it a file of its own."
            )
        notes.append(f"assumed: this is {'all_reduce_perf' if all_reduce else 'all_gather_perf'}, though {doubt}")
    if all(SMALL_BYTES < row.size < LARGE_BYTES for row in rows):
        raise InputError(
            f"{origin} has no size up to 8 KiB, for latency, or from 128 MiB, for bandwidth. Run with -b 8 -e 4G -f 2."
        )
    hosts = len(set(host_of.values())) if len(host_of) == ranks else None
    return Benchmark(origin, all_reduce, ranks, hosts, card, tuple(rows), tuple(notes))


def _row(line: str, columns: list[str], place: str) -> list[Row]:
    """The out-of-place half, which comes first. Nothing for a size too small to divide among the ranks."""
    words = line.split()
    cells = dict(reversed(list(zip(columns, words, strict=False))))
    try:
        size = int(cells["size"][:19])
        time_us, algbw, busbw = (float(cells[column]) for column in ("time", "algbw", "busbw"))
    except (KeyError, ValueError):
        raise InputError(f"{place}: expected numbers under size, time, algbw and busbw. {_WHAT_WORKS}") from None
    if len(words) < len(columns):
        raise InputError(f"{place}: the row is cut short, at {len(words)} of {len(columns)} columns. {_WHAT_WORKS}")
    if cells.get("root", "-1") != "-1":
        raise InputError(f"{place}: this collective has a root, and training waits for none such. {_WHAT_WORKS}")
    if any(column == "#wrong" and word not in ("0", "N/A") for column, word in zip(columns, words, strict=False)):
        raise InputError(f"{place}: the run computed wrong values. Mend the cluster and run it again.")
    if not size:
        return []
    if "error" in columns and algbw == busbw and time_us > 0 and 0.45 < algbw * time_us * 1e3 / size < 1:
        # The versions with that column gave an all-gather's or a reduce-scatter's busbw under algbw too.
        algbw = size / time_us / 1e3
    agree = 0.005 < time_us < 1e12 and math.isclose(size / time_us / 1e3, algbw, rel_tol=0.05, abs_tol=0.011)
    if not agree or not 0 <= busbw < math.inf:
        raise InputError(f"{place}: algbw must be size over time, in GB/s, and busbw at least 0. {_WHAT_WORKS}")
    checked = tuple(word != "N/A" for column, word in zip(columns, words, strict=False) if column in _VERDICTS)
    return [Row(size, time_us / 1e6, algbw * 1e9, busbw * 1e9, cells.get("redop"), checked)]


def _look_alike(row: Row, all_reduce: bool, ranks: int, origin: str) -> str | None:
    """For a run that is not named: another program that it may be. One that it must be is refused."""
    # Only a sendrecv has a busbw as high as its algbw on more than two ranks.
    is_pairwise = all_reduce or row.bus_bandwidth > row.algorithm_bandwidth * (1 - 0.5 / ranks) + 0.011e9
    name = "sendrecv_perf" if is_pairwise or row.redop == "sum" else "alltoall_perf"
    # Neither of the two validates in place.
    if row.checked == (True, False) or (row.redop is None if all_reduce else is_pairwise):
        raise InputError(f"{origin} is of {name}, by its table, and training waits for none such. {_WHAT_WORKS}")
    has_its_figures = ranks == 2 if all_reduce else row.redop == "none"
    return name if has_its_figures and not any(row.checked) else None


def _collective(row: Row, listed: int, origin: str) -> tuple[bool, int]:
    """Whether it is an all-reduce, and its ranks. busbw/algbw is 2(n-1)/n for one, and (n-1)/n for half of one."""
    if listed == 1 or not row.algorithm_bandwidth or not row.bus_bandwidth:
        raise InputError(f"{origin} shows no traffic between GPUs. Run on two or more, with -b 8 -e 4G -f 2.")
    ratio = row.bus_bandwidth / row.algorithm_bandwidth
    rounding = 0.015e9 / row.algorithm_bandwidth  # Both are printed to 0.01 GB/s.
    if listed:
        for passes in (2, 1):
            if abs(ratio - passes * (listed - 1) / listed) <= 0.02 + rounding:
                return passes == 2, listed
        raise InputError(f"{origin} lists {listed} ranks, and busbw/algbw = {ratio:.2f} does not fit. {_WHAT_WORKS}")
    passes = 2 if ratio >= 1 - rounding else 1
    gap = 1 - ratio / passes
    # A ratio of 1 is two ranks' all-reduce, but also a sendrecv, or an all-gather of very many.
    if not 4 * rounding < gap <= 0.5 + rounding or abs(ratio - 1) <= rounding:
        raise InputError(f"{origin} has no Rank lines, and its figures do not tell how many ran. {_WHAT_WORKS}")
    return passes == 2, round(1 / gap)
