"""Meshwright's step with its default settings against transformers with compiled layers, on one CPU rank.

python benchmarks/versus_transformers.py [--shapes small smollm2] [--precisions bf16 fp32] [--rounds 11] [--threads 1]

Exits with status 1 if a speed-up is under its target, or if the two sides' losses or gradient norms differ.
"""

import argparse
import sys
from functools import partial

import torch
import torch.distributed as dist
import transformers
from bare_step import BareStep, Shape, disagreement, print_comparison, take_turns, timed
from torch.testing._internal.distributed.fake_pg import FakeStore

from meshwright.ops.device import keep_freed_memory
from meshwright.spec.params import whole_box

SHAPES = {
    "small": Shape(576, 8, 1536, heads=9, kv_heads=3, vocab=8192, seq_len=512),
    "smollm2": Shape(576, 30, 1536, heads=9, kv_heads=3, vocab=49_152, seq_len=512, tied=True),
}
TARGETS, TOLERANCES = {"bf16": 1.15, "fp32": 1.10}, {"bf16": 3e-2, "fp32": 1e-3}
WARM_UP_STEPS = 2


class TransformersStep:
    """The twin of a `BareStep`: fp32 weights under autocast, compiled layers and loss, and the fused AdamW."""

    def __init__(self, ours, shape, **kernels):
        self._ours, settings = ours, ours.config.optimizer
        config = transformers.AutoConfig.for_model(**shape.config(), use_cache=False)
        self.model = model = transformers.AutoModelForCausalLM.from_config(config, **kernels)
        for name, parameter in model.named_parameters():
            parameter.detach().copy_(ours.weights(name, whole_box(parameter.shape)).view_as(parameter))
        for layer in model.model.layers:
            layer.compile()
        self._loss = torch.compile(lambda x, y: torch.nn.functional.cross_entropy(x.flatten(0, 1).float(), y.flatten()))
        groups = [
            {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": settings.weight_decay},
            {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
        ]
        self._optimizer = torch.optim.AdamW(groups, settings.lr, settings.betas, settings.eps, fused=True)

    def __call__(self):
        ours = self._ours
        with torch.autocast("cpu", torch.bfloat16, enabled=ours.config.train.precision == "bf16"):
            loss = self._loss(self.model(ours.tokens).logits, ours.labels)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), ours.config.optimizer.clip, foreach=True)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss.item(), norm.item()


def against_transformers(shape, settings):
    ours = BareStep(shape, *settings)
    return ours, TransformersStep(ours, shape)


def compare(make_sides, shape, precision, rounds):
    """Both sides' median seconds, the speed-up's quartiles, and how far the first steps' results differ."""
    torch.compiler.reset()
    ours, theirs = make_sides(shape, ("train.global_batch=4", "layout.micro_batch=4", f"train.precision={precision}"))
    sides = {"ours": partial(timed, ours), "theirs": partial(timed, theirs)}
    turns = take_turns(sides, rounds, WARM_UP_STEPS)
    difference = disagreement(*(own[:WARM_UP_STEPS] for own in turns.results.values()))
    return turns.seconds, turns.speed_up("ours", "theirs"), difference


def parse_and_set_up(description, shapes=SHAPES):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shapes", nargs="+", choices=shapes, default=list(shapes))
    parser.add_argument("--precisions", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be 1 or more.")
    torch.set_num_threads(options.threads)
    # `train` does this for itself. Here it speeds up both sides.
    keep_freed_memory()
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    return options


def main(description, make_sides, titles, targets):
    """`make_sides` gives the step that is judged and the one that it is judged against."""
    options = parse_and_set_up(description)
    print(f"{'':14}{titles[0]:>11}{titles[1]:>14}{titles[2]:>10}{'middle half':>14}{'results differ by':>19}")
    failed = False
    for name in options.shapes:
        for precision in options.precisions:
            seconds, speed_up, difference = compare(make_sides, SHAPES[name], precision, options.rounds)
            label = f"{name:9}{precision:5}{seconds['ours']:9.3f} s{seconds['theirs']:12.3f} s"
            failed |= print_comparison(label, speed_up, difference, targets[precision], TOLERANCES[precision])
    sys.exit(failed)


if __name__ == "__main__":
    main(__doc__, against_transformers, ("Meshwright", "transformers", "speed-up"), TARGETS)
