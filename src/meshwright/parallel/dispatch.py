"""The way of a micro-batch's tokens to their experts and back: a copy for each choice, by all-to-all, none dropped.

The copies travel in two waves, one for each half of a rank's experts. While one wave is multiplied the other is on the
wire, and no expert's GEMM is cut in two.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from meshwright.comm.group import Group, Pending
from meshwright.ops.device import to_device
from meshwright.ops.grouped_gemm import Groups
from meshwright.spec.experts import wave_shares

Arriving = Callable[[], Tensor]


@dataclass(frozen=True)
class Wave:
    experts: slice
    """Of this rank's own."""
    groups: Groups
    copies: slice
    """Of this rank's tokens."""
    sent: list[int]
    received: list[int]
    by_expert: Tensor | None
    """Rows arrive rank by rank, and this sorts them by expert. None where that is the same."""


class Dispatch:
    """Making one is a layer's only wait for the device. The backward pass and recomputation use it again."""

    def __init__(self, group: Group, experts: int, choice: Tensor) -> None:
        """`choice` is [tokens, top_k]."""
        self._group, self.choice = group, choice
        shares, chosen = wave_shares(experts, group.size), choice.flatten()
        self.load = chosen.new_zeros(experts).scatter_add_(0, chosen, torch.ones_like(chosen))
        """How many of this rank's tokens go to each expert."""
        loads = group.all_gather(self.load[None], "counts")
        self._order = _turns(shares, choice.device)[chosen].argsort(stable=True)
        self.places = _inverse(self._order).view_as(choice)
        """Where each choice stands among the copies."""
        table = loads.wait().cpu().numpy()
        self.waves: list[Wave] = []
        for of_ranks in shares:
            first, own = shares[0][group.index].start, of_ranks[group.index]
            arriving = table[:, own.start : own.stop]
            sent = [int(table[group.index, share.start : share.stop].sum()) for share in of_ranks]
            start = self.waves[-1].copies.stop if self.waves else 0
            self.waves.append(
                Wave(
                    slice(own.start - first, own.stop - first),
                    Groups.of(arriving.sum(0).tolist(), choice.device),
                    slice(start, start + sum(sent)),
                    sent,
                    arriving.sum(1).tolist(),
                    _transposition(arriving, choice.device) if min(arriving.shape) > 1 else None,
                )
            )

    def send_tokens(self, per_token: Tensor, purpose: str) -> list[Arriving]:
        """For each wave, what waits for the rows of this rank's experts."""
        return self._send(per_token.index_select(0, self._order // self.choice.shape[1]), purpose)

    def send_choices(self, per_choice: Tensor, purpose: str) -> list[Arriving]:
        """The same, from a row for each choice of each token."""
        return self._send(per_choice.index_select(0, self._order), purpose)

    def _send(self, copies: Tensor, purpose: str) -> list[Arriving]:
        return [
            partial(_sorted, self._group.all_to_all(copies[wave.copies], wave.sent, wave.received, purpose), wave)
            for wave in self.waves
        ]

    def way_back(self, purpose: str) -> "WayBack":
        return WayBack(self._group, self.choice.numel(), purpose)


class WayBack:
    """The experts' rows on their way to their tokens. They come to stand at the dispatch's `places`."""

    def __init__(self, group: Group, copies: int, purpose: str) -> None:
        self._group, self._copies, self._purpose = group, copies, purpose
        self._home: Tensor | None = None
        self._pending: list[Pending] = []

    def send(self, wave: Wave, rows: Tensor) -> None:
        if self._group.size == 1:
            self._home = rows
            return
        if self._home is None:
            self._home = rows.new_empty(self._copies, *rows.shape[1:])
        if wave.by_expert is not None:
            rows = rows.index_select(0, _inverse(wave.by_expert))
        home = self._home[wave.copies]
        self._pending.append(self._group.all_to_all(rows, wave.received, wave.sent, self._purpose, home))

    def wait(self) -> Tensor:
        while self._pending:
            self._pending.pop(0).wait()
        home, self._home = self._home, None
        assert home is not None
        return home


def _sorted(arrival: Pending, wave: Wave) -> Tensor:
    return arrival.wait() if wave.by_expert is None else arrival.wait().index_select(0, wave.by_expert)


@lru_cache(maxsize=16)
def _turns(shares: tuple[tuple[range, ...], ...], device: torch.device) -> Tensor:
    """For each expert, its place in the order of sending: wave by wave, and in a wave rank by rank."""
    in_order = [expert for of_ranks in shares for share in of_ranks for expert in share]
    return to_device(torch.tensor(in_order).argsort(), device)


def _inverse(order: Tensor) -> Tensor:
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))


def _transposition(sizes: NDArray[np.int64], device: torch.device) -> Tensor:
    """The index that takes runs of rows with those [ranks, experts] sizes to the order [experts, ranks]."""
    before = (sizes.cumsum() - sizes.flatten()).reshape(sizes.shape).T.flatten()
    lengths, rows = sizes.T.flatten(), int(sizes.sum())
    shifts, repeats = to_device(torch.from_numpy(np.stack([before - (lengths.cumsum() - lengths), lengths])), device)
    return torch.arange(rows, device=device) + torch.repeat_interleave(shifts, repeats, output_size=rows)
