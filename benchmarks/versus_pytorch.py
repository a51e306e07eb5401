"""Meshwright's step against stock PyTorch's on CPU ranks, across a slow link and inside one node.

sudo python benchmarks/versus_pytorch.py [--cases fsdp2 tensor] [--rate 400mbit] [--steps 7] [--compile]

Exits with status 1 if Meshwright is slower in a case, or if the two sides' losses or gradient norms differ.
"""

import argparse
import sys
from functools import partial

from bare_step import BareStep, Shape, disagreement, take_turns, timed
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


def compare_on_rank(settings, steps, compiled):
    ours = BareStep(SHAPE, "train.global_batch=8", *settings.split())
    sides = {"ours": partial(timed, ours), "theirs": partial(timed, PyTorchStep(ours, compiled))}
    seconds, results = take_turns(sides, steps, WARM_UP_STEPS)
    return seconds["ours"], seconds["theirs"], disagreement(results["ours"], results["theirs"])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rate", default="400mbit")
    parser.add_argument("--steps", type=int, default=7, help=f"timed steps, after {WARM_UP_STEPS} to warm up")
    parser.add_argument("--compile", action="store_true", help="compile PyTorch's layers, except under zero-bubble")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be 1 or more.")
    failed = False
    with two_nodes(options.rate) as nodes:
        print(f"{'':13}{'link':8}{'Meshwright':>11}{'PyTorch':>10}{'speed-up':>10}{'results differ by':>19}")
        for name in options.cases:
            placements, settings = CASES[name]
            for link, node_of_rank in placements.items():
                arguments = settings, options.steps, options.compile
                ours, theirs, difference = call_on_ranks(nodes, node_of_rank, compare_on_rank, *arguments)
                fault = "  NOT THE SAME WORK" if not difference <= TOLERANCE else "  SLOWER" if ours > theirs else ""
                row = f"{name:13}{link:8}{ours:9.3f} s{theirs:8.3f} s{theirs / ours:9.2f}x{difference:19.0e}"
                print(row + fault, flush=True)
                failed |= bool(fault)
    sys.exit(failed)


if __name__ == "__main__":
    main()
