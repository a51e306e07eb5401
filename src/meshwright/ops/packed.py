"""Attention over sequences of different lengths, end to end. Tensors are [tokens, heads, head_dim]."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from meshwright.ops.attention import aligned, attend, attend_backward, kernel_for
from meshwright.ops.choice import CHOICE
from meshwright.ops.device import to_device
from meshwright.ops.gemm import rows_to_round_up

PACKED_FLASH = "variable-length flash attention"
LONG_DOCUMENT = 2048
"""From this many tokens on, a document gets a call of its own: cuDNN is then 1.7 times as fast as flash attention."""
_aten = torch.ops.aten
_Pass = Callable[..., Sequence[Tensor]]


class Packing(NamedTuple):
    """The sequences' lengths. None is empty."""

    query_lengths: Sequence[int]
    key_lengths: Sequence[int]
    bounds: Tensor
    """On the device, int32 [2, sequences + 1]: where the queries of each begin, and where its keys do."""
    longest: tuple[int, int]
    runs: Sequence["Packing | int"] = ()
    """Where some documents are long: the length of each of those, and the packings of the short ones between."""

    @classmethod
    def of(cls, query_lengths: Sequence[int], key_lengths: Sequence[int], device: torch.device) -> "Packing":
        bounds = torch.tensor([[0, *accumulate(side)] for side in (query_lengths, key_lengths)], dtype=torch.int32)
        # Told of single queries, flash attention takes its path for decoding, with another layout of the log-sum-exp.
        longest = max([2, *query_lengths]), max([2, *key_lengths])
        return cls(query_lengths, key_lengths, to_device(bounds, device), longest)

    @classmethod
    def of_documents(cls, lengths: Sequence[int], device: torch.device) -> "Packing":
        """Each attends to itself, causally."""
        runs: list[Packing | int] = []
        if max(lengths) >= LONG_DOCUMENT:
            for is_long, group in groupby(lengths, lambda length: length >= LONG_DOCUMENT):
                run = list(group)
                runs += run if is_long else [cls.of(run, run, device)]
        return cls.of(lengths, lengths, device)._replace(runs=runs)

    def each(self, like_q: Sequence[Tensor], like_k: Sequence[Tensor]) -> Iterator[tuple[Tensor, ...]]:
        """Each sequence's part of these tensors, as a batch of one."""
        sides = (like_q, self.query_lengths), (like_k, self.key_lengths)
        return zip(*(x[None].split(lengths, dim=1) for side, lengths in sides for x in side), strict=True)


def attend_packed(q: Tensor, k: Tensor, v: Tensor, packing: Packing, causal: bool) -> Sequence[Tensor]:
    """Flash attention's variable-length kernel, with cuDNN for long documents. Else one call for each sequence."""
    if not takes_flash(q, k):
        return _joined([_first(attend(q, k, v, causal)) for q, k, v in packing.each([q], [k, v])])
    if _splits_into_runs(q, k, packing):
        return _run_by_run(packing, attend, attend_packed, q, k, v)
    head_dim = q.shape[-1]
    out, lse, *_ = _aten._flash_attention_forward(
        *aligned(q, k, v), *packing.bounds, *packing.longest, 0.0, causal, False, scale=head_dim**-0.5
    )
    return out[..., :head_dim], lse.t()


def attend_packed_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, packing: Packing, causal: bool
) -> Sequence[Tensor]:
    if not takes_flash(q, k):
        each = packing.each([dout, q, out, lse], [k, v])
        return _joined([_first(attend_backward(dout, q, k, v, out, lse, causal)) for dout, q, out, lse, k, v in each])
    if _splits_into_runs(q, k, packing):
        return _run_by_run(packing, attend_backward, attend_packed_backward, dout, q, k, v, out, lse)
    head_dim, lse = q.shape[-1], lse.new_empty(lse.t().shape).copy_(lse.t())
    no_dropout = q.new_empty(2, dtype=torch.uint64), q.new_empty((), dtype=torch.int64)
    tensors = (*aligned(dout, q, k, v, out), lse, *packing.bounds)
    grads = _aten._flash_attention_backward(*tensors, *packing.longest, 0.0, causal, *no_dropout, scale=head_dim**-0.5)
    return [grad[..., :head_dim] for grad in grads]


def takes_flash(q: Tensor, k: Tensor) -> bool:
    """Asked of one token: the answer depends on the device, the precision and the heads."""
    return CHOICE.allows(PACKED_FLASH) and kernel_for(q[None, :1], k[None, :1], False, cudnn=False) == "flash"


def _splits_into_runs(q: Tensor, k: Tensor, packing: Packing) -> bool:
    return bool(packing.runs) and kernel_for(q[None, :2], k[None, :2], True) == "cudnn"


def _run_by_run(packing: Packing, if_long: _Pass, if_short: _Pass, *tensors: Tensor) -> list[Tensor]:
    sizes = [run if isinstance(run, int) else sum(run.query_lengths) for run in packing.runs]
    results = [
        _first(if_long(*_padded(parts), True), run) if isinstance(run, int) else if_short(*parts, run, True)
        for run, *parts in zip(packing.runs, *(x.split(sizes) for x in tensors), strict=True)
    ]
    return _joined(results)


def _padded(document: Sequence[Tensor]) -> list[Tensor]:
    """As a batch of one, at one of eight lengths to the octave: cuDNN builds a plan for every shape that it meets.

    No token attends to the zeros after it, and their own gradients are zero.
    """
    missing = rows_to_round_up(len(document[0]))
    return [pad(x, (0, 0) * (x.ndim - 1) + (0, missing))[None] for x in document]


def _first(batch: Sequence[Tensor], length: int | None = None) -> list[Tensor]:
    return [x[0, :length] for x in batch]


def _joined(results: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    return [torch.cat(parts) for parts in zip(*results, strict=True)]
