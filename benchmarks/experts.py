"""A mixture of experts on one CPU rank, against the fastest experts implementation of transformers.

python benchmarks/experts.py [--shapes few many] [--precisions bf16 fp32] [--rounds 11] [--threads 1]

A short race picks the peer's fastest form, compiled or not. Exits with status 1 if a speed-up is under its target, or
if the two sides' losses or gradient norms differ.
"""

import sys
from functools import partial

import torch
from bare_step import BareStep, Shape, disagreement, print_comparison, take_turns, timed
from versus_transformers import TOLERANCES, WARM_UP_STEPS, TransformersStep, parse_and_set_up

SHAPES = {
    "few": Shape(512, 4, 1024, heads=8, kv_heads=4, vocab=8192, seq_len=512, experts=8, top_k=2),
    "many": Shape(512, 4, 192, heads=8, kv_heads=4, vocab=8192, seq_len=512, experts=64, top_k=8),
}
TARGET = 1.15
# batched_mm copies an expert's matrices for every token, which at these sizes is over 20 GB a layer.
IMPLEMENTATIONS = ("grouped_mm", "eager")
_RACE_ROUNDS = 3


def peer(ours, shape, implementation, compiles_experts):
    step = TransformersStep(ours, shape, experts_implementation=implementation)
    for layer in () if compiles_experts else step.model.model.layers:
        layer.mlp.experts.forward = torch.compiler.disable(layer.mlp.experts.forward)
    return step


def fastest_form(ours, shape):
    seconds = {}
    for form in ((implementation, compiles) for implementation in IMPLEMENTATIONS for compiles in (True, False)):
        torch.compiler.reset()
        trial = {"peer": partial(timed, peer(ours, shape, *form))}
        seconds[form] = take_turns(trial, _RACE_ROUNDS, WARM_UP_STEPS).seconds["peer"]
    print(
        *(f"  {name}{', experts compiled' * compiled}: {s:.3f} s" for (name, compiled), s in seconds.items()), sep="\n"
    )
    return min(seconds, key=seconds.get)


def main():
    options, failed = parse_and_set_up(__doc__, SHAPES), False
    print(f"{'':14}{'Meshwright':>11}{'transformers':>14}{'speed-up':>10}{'middle half':>14}{'results differ by':>19}")
    for name in options.shapes:
        for precision in options.precisions:
            shape = SHAPES[name]
            ours = BareStep(shape, "train.global_batch=4", "layout.micro_batch=4", f"train.precision={precision}")
            form = fastest_form(ours, shape)
            torch.compiler.reset()
            sides = {"ours": partial(timed, ours), "theirs": partial(timed, peer(ours, shape, *form))}
            turns = take_turns(sides, options.rounds, WARM_UP_STEPS)
            difference = disagreement(*(own[:WARM_UP_STEPS] for own in turns.results.values()))
            label = f"{name:9}{precision:5}{turns.seconds['ours']:9.3f} s{turns.seconds['theirs']:12.3f} s"
            failed |= print_comparison(
                label, turns.speed_up("ours", "theirs"), difference, TARGET, TOLERANCES[precision]
            )
    sys.exit(failed)


if __name__ == "__main__":
    main()
