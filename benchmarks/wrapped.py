"""A Llama on transformers' own layers against the same Llama on hand-tuned blocks, on one CPU rank.

python benchmarks/wrapped.py [--shapes small smollm2] [--precisions bf16 fp32] [--rounds 11] [--threads 2]

Exits with status 1 if the wrapped one is under its target, or if the two sides' losses or gradient norms differ.
"""

import sys
from functools import partial

import torch
from bare_step import BareStep, disagreement, take_turns, timed
from versus_transformers import SHAPES, TOLERANCES, WARM_UP_STEPS, parse_and_set_up

TARGET = 0.9


def compare(shape, precision, rounds):
    torch.compiler.reset()
    settings = "train.global_batch=4", "layout.micro_batch=4", f"train.precision={precision}"
    tuned = BareStep(shape, *settings)
    wrapped = BareStep(shape, *settings, "model.implementation=transformers", weights=tuned.weights)
    turns = take_turns({"wrapped": partial(timed, wrapped), "tuned": partial(timed, tuned)}, rounds, WARM_UP_STEPS)
    difference = disagreement(*(own[:WARM_UP_STEPS] for own in turns.results.values()))
    return turns.seconds, turns.speed_up("wrapped", "tuned"), difference


def main():
    options, failed = parse_and_set_up(__doc__), False
    print(f"{'':14}{'wrapped':>11}{'hand-tuned':>14}{'speed':>10}{'middle half':>14}{'results differ by':>19}")
    for name in options.shapes:
        for precision in options.precisions:
            seconds, (low, median, high), difference = compare(SHAPES[name], precision, options.rounds)
            fault = "  UNDER ITS TARGET" * (median < TARGET)
            fault += "  NOT THE SAME WORK" * (not difference <= TOLERANCES[precision])
            row = f"{name:9}{precision:5}{seconds['wrapped']:9.3f} s{seconds['tuned']:12.3f} s{median:9.2f}x"
            print(f"{row}{low:7.2f} to{high:5.2f}{difference:18.0e}{fault}", flush=True)
            failed |= bool(fault)
    sys.exit(failed)


if __name__ == "__main__":
    main()
