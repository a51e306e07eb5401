"""A Llama on transformers' own layers against the same Llama on hand-tuned blocks, on one CPU rank.

python benchmarks/wrapped.py [--shapes small smollm2] [--precisions bf16 fp32] [--rounds 11] [--threads 2]

Exits with status 1 if the wrapped one is under its target, or if the two sides' losses or gradient norms differ.
"""

from bare_step import BareStep
from versus_transformers import main

TARGETS = {"bf16": 0.9, "fp32": 0.9}


def against_hand_tuned(shape, settings):
    tuned = BareStep(shape, *settings)
    return BareStep(shape, *settings, "model.implementation=transformers", weights=tuned.weights), tuned


if __name__ == "__main__":
    main(__doc__, against_hand_tuned, ("wrapped", "hand-tuned", "speed"), TARGETS)
