"""Logs into which a job script ran several nccl-tests."""

import random
import re
from itertools import chain

import pytest

from meshwright.cluster.importers.build import build_cluster
from meshwright.cluster.importers.nccl_log import parse_nccl_log
from meshwright.errors import InputError

# Of each program: its redop, its root, and whether it validates in place.
COLUMNS = {
    "all_reduce": ("sum", -1, True),
    "all_gather": ("none", -1, True),
    "reduce_scatter": ("sum", -1, True),
    "alltoall": ("none", -1, False),
    "sendrecv": ("sum", -1, False),
    "broadcast": ("none", 0, True),
}


def run(program, ranks, busbw, *, is_named=True, validates=True, sizes=(1024, 2**28, 2**30)):
    redop, root, in_place = COLUMNS[program]
    share = (ranks - 1) / ranks
    ratio = {"all_reduce": 2 * share, "sendrecv": 1, "broadcast": 1}.get(program, share)
    lines = [f"# Collective test starting: {program}_perf"] * is_named
    lines += ["# nThread 1 nGpus 1 minBytes 1024 maxBytes 1073741824", "#", "# Using devices"]
    lines += [f"#  Rank {r} Group  0 Pid 7 on n{r // 8} device {r % 8} [0x1b] NVIDIA H100" for r in range(ranks)]
    lines += ["#  size  count  type  redop  root" + "  time  algbw  busbw #wrong" * 2]
    for size in sizes:
        time_us = max(28, size * ratio / busbw / 1e3)
        figures = f"{time_us:.1f} {size / time_us / 1e3:.2f} {size * ratio / time_us / 1e3:.2f}"
        halves = [f"{figures} {0 if is_checked else 'N/A'}" for is_checked in (validates, validates and in_place)]
        lines.append(f"  {size} {size // 4} float {redop} {root}  {'  '.join(halves)}")
    return "\n".join([*lines, "# Out of bounds values : 0 OK", f"# Avg bus bandwidth : {busbw}", ""])


def read(text):
    runs, passed_over = parse_nccl_log(text, "job.log")
    return [(each.all_reduce, each.ranks, round(each.rows[-1].bus_bandwidth / 1e9)) for each in runs], passed_over


@pytest.mark.parametrize("is_named", [True, False])
def test_any_sequence_of_runs_gives_those_that_training_waits_for(is_named):
    rng = random.Random(0)
    for _ in range(40):
        runs = [(rng.choice([*COLUMNS]), rng.choice([2, 8, 32]), rng.randint(20, 350)) for _ in range(4)]
        runs.insert(rng.randrange(5), ("all_gather", 8, 300))
        wanted = [(name == "all_reduce", *rest) for name, *rest in runs if COLUMNS[name][1:] == (-1, True)]
        found, passed_over = read("".join(run(*each, is_named=is_named) for each in runs))
        assert (found, len(passed_over)) == (wanted, len(runs) - len(wanted))


def test_one_log_sets_two_tiers_and_says_what_it_passed_over(tmp_path):
    runs = [run("all_gather", 32, 320), run("alltoall", 32, 40), run("all_gather", 8, 300), run("all_gather", 2, 200)]
    (tmp_path / "job.log").write_text("".join([*runs, run("all_gather", 8, 250, sizes=[2**27])]))
    cluster, notes = build_cluster("dgx-h100", None, None, [tmp_path / "job.log"])
    assert [tier.bandwidth for tier in cluster.tiers[:2]] == [300e9, 40e9]
    assert f"passed over a run: {tmp_path / 'job.log'}, line 43: alltoall_perf is not" in "\n".join(notes)


GOOD = run("all_gather", 8, 300, is_named=False)
SLOW = run("all_gather", 8, 100, is_named=False)
FAILURE = "n0: Test NCCL failure common.cu:1 'unhandled system error'\n"


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        (SLOW.partition("#  Rank 5")[0] + FAILURE, "no results"),
        (SLOW.partition("# Using")[0] + FAILURE, "no results"),
        (SLOW.partition("  1073741824 ")[0] + FAILURE, "broke off"),
        (SLOW.rpartition(" float")[0] + "\n", "expected numbers"),
        (SLOW.replace(": 0 OK", ": 8 FAILED"), "wrong values"),
        (run("all_gather", 8, 100, sizes=[2**25]), "no size up to 8 KiB"),
        (run("all_reduce", 1, 100), "no traffic"),
        (run("alltoall", 8, 100, is_named=False, validates=False), "alltoall_perf prints the same table"),
        (run("sendrecv", 2, 100, is_named=False, validates=False), "sendrecv_perf prints the same table"),
        (run("sendrecv", 64, 100, is_named=False, validates=False), "is of sendrecv_perf"),
    ],
    ids=range(10),
)
def test_a_run_of_no_use_spoils_no_other(bad, reason):
    for text in (bad + GOOD, GOOD + bad):
        found, (note,) = read(text)
        assert found == [(False, 8, 300)]
        assert reason in note


def test_a_run_that_is_alone_gets_the_benefit_of_the_doubt_and_no_more():
    (alone,), _ = parse_nccl_log(run("all_gather", 8, 300, is_named=False, validates=False), "job.log")
    assert "assumed: this is all_gather_perf" in str(alone.notes)
    with pytest.raises(InputError, match="is of alltoall_perf"):
        read(run("alltoall", 8, 300, is_named=False))


@pytest.mark.parametrize("ranks", [2, 8, 64])
def test_old_versions_gave_a_gather_s_busbw_twice(ranks):
    def old(redop, busbw):
        lines = [f"#   Rank {r} Pid 7 on n{r // 8} device {r % 8} [0x1b] A100" for r in range(ranks)]
        lines += [f"# size count type {'redop' if redop else ''}" + " time algbw busbw error" * 2]
        time_us = 2**30 * (ranks - 1) / ranks / busbw / 1e3
        return "\n".join([*lines, f"{2**30} 8 float {redop}" + f" {time_us:.1f} {busbw:.2f} {busbw:.2f} N/A" * 2, ""])

    assert read(old("", 210) + old("sum", 220)) == ([(False, ranks, 210), (False, ranks, 220)], [])


def test_a_log_with_no_run_of_use_gives_each_reason():
    with pytest.raises(InputError, match=r"(?s)2 runs, and none can be used.*alltoall_perf.*sendrecv_perf"):
        read(run("alltoall", 8, 100) + run("sendrecv", 8, 100))


@pytest.mark.parametrize(
    "label",
    [" {}: ", "[{}] ", "[1,{}]<stdout>:", "[1,{}][n0:77]<stdout>: ", "Tue Mar  3 09:00:00 2026[1,{}]<stdout>:"],
)
def test_labels_keep_runs_apart_that_went_on_at_once(label):
    first, second = (run("all_gather", 8, busbw) + run("all_reduce", 16, busbw) for busbw in (300, 200))
    lines = [[label.format(n) + line for line in text.splitlines()] for n, text in enumerate([first, second])]
    debug = [label.format(2) + "n1:7:7 [0] NCCL INFO Connected all rings"] * len(lines[0])
    assert read("\n".join(chain(*zip(*lines, debug, strict=True)))) == read(first + second)


def test_mpirun_may_tag_the_pieces_of_a_row():
    tagged = re.sub(r"(?m)^|(?<=none -1)", "[1,0]<stdout>:", GOOD)
    assert read(tagged) == ([(False, 8, 300)], [])


def test_a_paste_may_have_lost_its_hash_signs():
    assert read(re.sub(r"(?m)^#", "", GOOD + SLOW)) == read(GOOD + SLOW)
