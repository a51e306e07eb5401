"""A skeleton that runs on a few tokens on the CPU, with weights that are random and take little memory."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch import Tensor

from meshwright.comm.group import Group
from meshwright.comm.ledger import Ledger
from meshwright.models.wrapped.cut import Cut, Inputs
from meshwright.ops.choice import CHOICE
from meshwright.parallel import attention
from meshwright.parallel.autograd import Frame, within
from meshwright.parallel.masks import AttentionMasks

CPU = torch.device("cpu")
TOKENS = 12
EXACT, CLOSE = 1e-5, 1e-3
"""Relative distances: for the same kernels in another order of calls, and for other kernels."""
_PERIOD, _EXPERT_STRIDE = 1_000_003, 1040


def random_weights(cut: Cut, names: Iterable[str]) -> dict[str, Tensor]:
    """Leaves near the module's own start. The large ones are all views of one pool, the size of the largest."""
    generator, originals = torch.Generator().manual_seed(0), {name: cut.originals[name].detach() for name in names}
    widths = sorted(min(x.shape[-2:]) for x in originals.values() if x.ndim > 1) or [1]
    std = widths[len(widths) // 2] ** -0.5
    # Stacked experts overlap each other, or a large model's would be the largest tensor by far.
    strides = {name: (_EXPERT_STRIDE, x.shape[2], 1) for name, x in originals.items() if x.is_meta and x.ndim == 3}
    sizes = (
        x[0].numel() + len(x) * _EXPERT_STRIDE if name in strides else x.numel()
        for name, x in originals.items()
        if x.is_meta
    )
    largest = max(sizes, default=0)
    period = torch.randn(_PERIOD * bool(largest), generator=generator).mul_(std)
    pool, weights = period.repeat(math.ceil(largest / _PERIOD) + 1), {}
    for number, (name, x) in enumerate(originals.items()):
        if x.is_meta:
            own = pool[number * 4096 % (_PERIOD - 3) :]
            weights[name] = (
                own.as_strided(x.shape, strides[name]) if name in strides else own[: x.numel()].view(x.shape)
            ).detach()
        else:
            # Zeros and ones would hide a part that is misplaced or left out.
            weights[name] = x.float() + torch.randn(x.shape, generator=generator) * (std if x.ndim > 1 else 0.1)
    return {name: x.requires_grad_() for name, x in weights.items()}


def random_inputs(vocab: int, sequences: int = 2, tokens: int = TOKENS) -> Inputs:
    """The lowest ids are often special, and a padding token has no gradient."""
    return Inputs(
        torch.randint(min(8, vocab // 2), vocab, (sequences, tokens), generator=torch.Generator().manual_seed(0))
    )


@contextmanager
def on_one_rank(tp: Group | None = None, stand_in: attention.Attend | None = None) -> Iterator[None]:
    alone = Group("alone", [0], 0, None, Ledger())
    with (
        patch.object(attention, "stand_in", stand_in),
        # A kernel that is built here would read tensors that have no contents.
        patch.object(CHOICE, "compile", False),
        within(Frame({"tp": tp or alone, "cp": alone}, AttentionMasks(alone, CPU))),
        torch.random.fork_rng([]),
    ):
        yield


def distance(actual: Tensor, expected: Tensor) -> float:
    """Relative and by norm. It is infinite for a NaN, or for another shape."""
    if actual.shape != expected.shape:
        return math.inf
    # Some models give tokens that they never predict a logit of minus infinity, or nearly.
    actual, expected = (x.detach().double().clamp(min=-1e6) for x in (actual, expected))
    size = expected.where(expected > -1e6, 0).norm().clamp(min=1e-30)
    return float(((actual - expected).norm() / size).nan_to_num(math.inf))
