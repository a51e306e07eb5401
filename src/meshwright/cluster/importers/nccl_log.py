"""A log of nccl-tests, which may hold several runs, some of them of no use, and a launcher's labels."""

import re
from collections import defaultdict

from meshwright.cluster.importers.lines import numbered_lines
from meshwright.cluster.importers.nccl_tests import HEADER, PROGRAM, RANK, Benchmark, Lines, parse_run
from meshwright.errors import InputError

# From `srun --label` and `mpiexec -l`.
_LABEL = re.compile(r"(\d+:|\[\d+\])(?:\s+|$)")
# From `mpirun --tag-output`, which tags each piece of a row that is printed in pieces.
_TAG = re.compile(r"(\[[\w@.-]{1,99},\d+\])(?:\[[\w.:-]{1,99}\])?<stdout>:")
# What a run prints before its rows, in that order. Older versions lack some.
_OPENING = (PROGRAM, re.compile(r"#?\s*nThread\s"), re.compile(r"#?\s*Using devices"), RANK, HEADER)
_CLOSING = re.compile(r"#?\s*(?:Out of bounds values|Avg bus bandwidth|Collective test concluded)")
_MOST_REASONS = 5


def parse_nccl_log(text: str, origin: str) -> tuple[list[Benchmark], list[str]]:
    """The runs that measure something, and a note on each of the others."""
    runs = [run for stream in _streams(text, origin) for run in _runs(stream)]
    if len(runs) <= 1:
        return [parse_run(runs[0] if runs else [], origin, is_alone=True)], []
    usable, reasons = list[Benchmark](), list[str]()
    some_ended = any(map(_has_ended, runs))
    for run in runs:
        name = run[0][0].replace(f"{origin}, line", f"{origin}, the run from line")
        try:
            benchmark = parse_run(run, name, is_alone=False)
            if some_ended and not _has_ended(run):
                raise InputError(f"{name} broke off before its last lines. Run it again.")
            usable.append(benchmark)
        except InputError as error:
            reasons.append(str(error))
    if not usable:
        shown = "".join(f"\n  {reason}" for reason in reasons[:_MOST_REASONS])
        raise InputError(f"{origin} has {len(runs)} runs, and none can be used:{shown}")
    return usable, [f"passed over a run: {reason}" for reason in reasons]


def _streams(text: str, origin: str) -> list[Lines]:
    """The lines of each process, without its label. Runs that went on at the same time are thus kept apart."""
    streams: dict[str, Lines] = defaultdict(list)
    for place, line in numbered_lines(text, origin):
        label = ""
        if found := _TAG.search(line):
            # A time stamp may come before the tag.
            label, line = found[1], _TAG.sub("", line[found.start() :]).strip()
        elif found := _LABEL.match(line):
            label, line = found[1], line[found.end() :]
        streams[label].append((place, line))
    return list(streams.values())


def _runs(lines: Lines) -> list[Lines]:
    """A run begins at an opening line that the run before it has printed already, or is past."""
    runs: list[Lines] = []
    reached, ranks = len(_OPENING), set[str]()
    for place, line in lines:
        stage = next((stage for stage, pattern in enumerate(_OPENING) if pattern.match(line)), None)
        if stage is not None:
            rank = RANK.match(line)
            is_another_rank = rank and rank[1] not in ranks
            if stage < reached or (stage == reached and not is_another_rank):
                runs.append([])
                ranks.clear()
            reached = stage
            if rank:
                ranks.add(rank[1])
        if runs:
            runs[-1].append((place, line))
    return runs


def _has_ended(run: Lines) -> bool:
    return any(_CLOSING.match(line) for _, line in run)
