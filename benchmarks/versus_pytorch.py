"""Meshwright's step against compiled PyTorch's on CPU ranks, across a slow link and inside one node.

sudo python benchmarks/versus_pytorch.py [--cases fsdp2 tensor] [--links inside] [--rate 400mbit] [--steps 25]

Meshwright has its default settings. PyTorch's layers are compiled, except under zero-bubble, which cannot split a
compiled backward pass. Exits with status 1 if a speed-up is under its target, or if the two sides' losses or
gradient norms differ.
"""

import argparse
import sys
from functools import partial

from bare_step import BareStep, Shape, disagreement, print_comparison, take_turns, timed
from pytorch_side import PyTorchStep
from two_tier import call_on_ranks, two_nodes

SHAPE = Shape(hidden=256, layers=4, mlp_width=768, heads=4, kv_heads=2, vocab=2048, seq_len=256)
PAIR = {"across": [0, 1], "inside": [0, 0]}
CASES = {
    "fsdp2": (PAIR, "layout.dp=2 layout.zero=3 layout.micro_batch=4"),
    "hsdp": ({"both": [0, 0, 1, 1]}, "layout.dp=4 layout.zero=3 layout.zero_group=2 layout.micro_batch=1"),
    "tensor": (PAIR, "layout.tp=2 layout.micro_batch=4"),
    "1f1b": (PAIR, "layout.pp=2 layout.micro_batch=1"),
    "zero-bubble": (PAIR, "layout.pp=2 layout.micro_batch=1 layout.schedule=zero-bubble"),
}
WARM_UP_STEPS = 2
TOLERANCE = 1e-4
TARGETS = {("fsdp2", "inside"): 1.1, ("tensor", "inside"): 1.1, ("1f1b", "inside"): 1.1}
"""Elsewhere the target is to be no slower."""


def compare_on_rank(settings, steps):
    ours = BareStep(SHAPE, "train.global_batch=8", *settings.split())
    sides = {"ours": partial(timed, ours), "theirs": partial(timed, PyTorchStep(ours, compiled=True))}
    turns = take_turns(sides, steps, WARM_UP_STEPS)
    # Adam makes rounding grow, so only the first steps are compared.
    difference = disagreement(*(own[: WARM_UP_STEPS + 1] for own in turns.results.values()))
    return *turns.seconds.values(), turns.speed_up("ours", "theirs"), difference


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rate", default="400mbit")
    parser.add_argument("--steps", type=int, default=25, help=f"timed steps, after {WARM_UP_STEPS} to warm up")
    parser.add_argument("--links", nargs="+", choices=(*PAIR, "both"), default=(*PAIR, "both"))
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be 1 or more.")
    failed = False
    with two_nodes(options.rate) as nodes:
        print(f"{'':13}{'link':8}{'Meshwright':>11}{'PyTorch':>10}{'speed-up':>10}", end="")
        print(f"{'middle half':>14}{'results differ by':>19}")
        for name in options.cases:
            placements, settings = CASES[name]
            for link in (link for link in options.links if link in placements):
                answer = call_on_ranks(nodes, placements[link], compare_on_rank, settings, options.steps)
                ours, theirs, speed_up, difference = answer
                label = f"{name:13}{link:8}{ours:9.3f} s{theirs:8.3f} s"
                failed |= print_comparison(label, speed_up, difference, TARGETS.get((name, link), 1), TOLERANCE)
    sys.exit(failed)


if __name__ == "__main__":
    main()
