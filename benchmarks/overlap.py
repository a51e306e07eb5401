"""How much of each axis's traffic is hidden behind arithmetic, on two CPU ranks joined by a slow link.

sudo python benchmarks/overlap.py [--cases cp zero-3] [--steps 13]

Each step is timed four ways in turn: with overlap on and off, and with the link slow and fast. What the slow link adds
with overlap off is the traffic's time. What it adds with overlap on is the part that is exposed. A slow and a fast
step are neighbours in time, and the median of their differences counts, so a drift in the machine's speed cancels.
"""

import argparse
import functools
import inspect
import random
import statistics
from contextlib import ExitStack, contextmanager, nullcontext
from typing import NamedTuple
from unittest.mock import patch

import torch.distributed as dist
from bare_step import BareStep, Shape, take_turns, timed
from two_tier import call_on_ranks, shape_link, two_nodes

from meshwright.comm.group import Group, Pending

FAST_RATE = "100gbit"
# Small beside every message, or the shaper itself would hide traffic by saving up for it during the arithmetic.
# Below 64 kB it would cut up the kernel's large packets, and that work would take the cores from the ranks.
BURST = "72kb"
WIDE = Shape(hidden=512, layers=2, mlp_width=1536, heads=8, kv_heads=4, vocab=512, seq_len=256)
DEEP = Shape(hidden=256, layers=6, mlp_width=768, heads=4, kv_heads=2, vocab=512, seq_len=256)
# With few weights, since the ranks of a ring sum their gradients too.
LONG = Shape(hidden=128, layers=2, mlp_width=384, heads=2, kv_heads=2, vocab=512, seq_len=2048)


class Case(NamedTuple):
    shape: Shape
    rate: str
    """Such that the traffic takes less time than the arithmetic, and not much less."""
    settings: str


CASES = {
    "tp": Case(WIDE, "800mbit", "layout.tp=2 layout.micro_batch=4 train.global_batch=4"),
    "tp-chunks": Case(WIDE, "800mbit", "layout.tp=2 layout.micro_batch=4 train.global_batch=4 layout.tp_chunks=4"),
    "cp": Case(LONG, "400mbit", "layout.cp=2 layout.micro_batch=2 train.global_batch=2"),
    "pp": Case(DEEP, "100mbit", "layout.pp=2 train.global_batch=6"),
    "pp-interleaved": Case(DEEP, "300mbit", "layout.pp=2 layout.virtual_stages=2 train.global_batch=6"),
    "zero-1": Case(DEEP, "800mbit", "layout.dp=2 layout.zero=1 layout.micro_batch=3 train.global_batch=6"),
    "zero-3": Case(DEEP, "800mbit", "layout.dp=2 layout.zero=3 layout.micro_batch=3 train.global_batch=6"),
}


@contextmanager
def overlap_off():
    """Every exchange is waited for where it starts. All ranks post transfers in one order, so none deadlocks."""

    def blocking(start):
        def start_and_wait(*arguments, **keywords):
            pending = start(*arguments, **keywords)
            pending.wait()
            return pending

        return start_and_wait

    with ExitStack() as stack:
        stack.enter_context(patch("meshwright.parallel.pipeline.with_receives_first", tuple))
        for name, method in inspect.getmembers(Group, inspect.isfunction):
            if inspect.signature(method).return_annotation is Pending:
                stack.enter_context(patch.object(Group, name, blocking(method)))
        yield


def measure_on_rank(name, nodes, steps):
    shape, slow_rate, settings = CASES[name]
    modes = nullcontext, overlap_off
    # A pipeline keeps the order of its first step's transfers.
    step_of = {mode: BareStep(shape, *settings.split()) for mode in modes}

    def trial(mode, rate):
        if dist.get_rank() == 0:
            shape_link(nodes, rate, BURST if rate == slow_rate else "16mb")
        with mode():
            seconds, _ = timed(step_of[mode])
        return seconds, seconds

    trials = {(m, rate): functools.partial(trial, m, rate) for m in modes for rate in (slow_rate, FAST_RATE)}
    medians, every = take_turns(trials, steps, warm_up=1)
    exposed, traffic = (
        [slow - fast for slow, fast in zip(every[mode, slow_rate], every[mode, FAST_RATE], strict=True)][1:]
        for mode in modes
    )
    return medians[nullcontext, slow_rate], medians[overlap_off, slow_rate], traffic, exposed


def hidden_share(traffic, exposed):
    """With its standard error, from resampling the rounds."""

    def share(rounds):
        return 1 - statistics.median(exposed[i] for i in rounds) / statistics.median(traffic[i] for i in rounds)

    rounds, rng = range(len(traffic)), random.Random(0)
    return share(rounds), statistics.pstdev(share(rng.choices(rounds, k=len(rounds))) for _ in range(500))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--steps", type=int, default=13, help="timed steps each way, after one to warm up")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be 1 or more.")
    with two_nodes(FAST_RATE) as nodes:
        titles = "overlap on", "overlap off", "traffic", "exposed", "hidden"
        print(f"{'':15}{'link':>8}" + "".join(f"{title:>13}" for title in titles))
        for name in options.cases:
            on, off, traffic, exposed = call_on_ranks(nodes, [0, 1], measure_on_rank, name, nodes, options.steps)
            medians = on, off, statistics.median(traffic), statistics.median(exposed)
            share, error = hidden_share(traffic, exposed)
            times = "".join(f"{seconds:11.3f} s" for seconds in medians)
            print(f"{name:15}{CASES[name].rate:>8}{times}{share:13.0%} +- {error:.0%}", flush=True)


if __name__ == "__main__":
    main()
