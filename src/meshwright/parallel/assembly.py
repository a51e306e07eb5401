"""Putting parameters together from the ranks' pieces, for one rank or for several at once."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from meshwright.comm.mesh import Mesh
from meshwright.spec.params import Box, Param

_CORNERS = 4


class Assembler:
    """A reader that all ranks call together. Only rank 0's result means anything."""

    def __init__(self, mesh: Mesh, unique_pieces: Iterable[tuple[Param, Box, Tensor]]) -> None:
        self.mesh = mesh
        self._pieces: dict[str, list[tuple[Box, Tensor]]] = defaultdict(list)
        for param, box, values in unique_pieces:
            self._pieces[param.name].append((box, values))

    def __call__(self, name: str, wanted: Box) -> Tensor:
        whole = torch.zeros(wanted.shape, device=self.mesh.device)
        for box, values in self.held_of(name, wanted):
            whole[box.within(wanted)] = values
        # Exactly one rank holds each element. Summed as integers with zeros, its bits arrive unchanged.
        self.mesh.world.reduce_to_first(whole.view(torch.int32), "export").wait()
        return whole

    def held_of(self, name: str, wanted: Box) -> Iterator[tuple[Box, Tensor]]:
        for box, values in self._pieces[name]:
            if (shared := box.overlap(wanted)).size:
                yield shared, values[shared.within(box)]


class ParallelReader:
    """A reader that the `readers` call at once, each for boxes of its own. Every rank ends by calling `serve`.

    A round is an all-gather of what each wants, and an all-to-all in which each element travels once.
    """

    def __init__(self, pieces: Assembler, names: Sequence[str], readers: Sequence[int]) -> None:
        """All ranks give the same `names` and `readers`, in rising order."""
        self._pieces, self._mesh, self._names, self._readers = pieces, pieces.mesh, names, list(readers)
        self._numbers = {name: number for number, name in enumerate(names)}

    def __call__(self, name: str, wanted: Box) -> Tensor:
        """On the host."""
        stream = self._round([self._numbers[name], *_corners(wanted)])
        assert stream is not None
        whole, filled = torch.empty(wanted.shape), 0
        while len(stream):
            box = _box(stream[:_CORNERS].tolist())
            whole[box.within(wanted)] = stream[_CORNERS:][: box.size].view(torch.float32).view(box.shape)
            stream, filled = stream[_CORNERS + box.size :], filled + box.size
        assert filled == wanted.size, f"the ranks hold {filled} of {wanted.size} elements of {name}"
        return whole

    def serve(self) -> None:
        """Until no reader wants more."""
        while self._round([-1] * (1 + _CORNERS)) is not None:
            pass

    def _round(self, wish: list[int]) -> Tensor | None:
        """The boxes that arrive, each as its corners and then its values' bits. None if nobody had a wish."""
        world, device = self._mesh.world, self._mesh.device
        wishes = self._gather(wish)[self._readers].tolist()
        if all(number < 0 for number, *_ in wishes):
            return None
        parts, sent = [torch.empty(0, dtype=torch.int32, device=device)], [0] * world.size
        for reader, (number, *corners) in zip(self._readers, wishes, strict=True):
            for box, values in self._pieces.held_of(self._names[number], _box(corners)) if number >= 0 else ():
                parts.append(torch.tensor(_corners(box), dtype=torch.int32, device=device))
                parts.append(values.float().flatten().contiguous().view(torch.int32))
                sent[reader] += _CORNERS + box.size
        sizes = self._gather([sent[reader] for reader in self._readers])
        received = sizes[:, self._readers.index(world.index)].tolist() if wish[0] >= 0 else [0] * world.size
        return world.all_to_all(torch.cat(parts), sent, received, "export").wait().cpu()

    def _gather(self, row: list[int]) -> Tensor:
        return self._mesh.world.all_gather(torch.tensor([row], device=self._mesh.device), "export").wait().cpu()


def _corners(box: Box) -> list[int]:
    return [box.rows.start, box.rows.stop, box.columns.start, box.columns.stop]


def _box(corners: Sequence[int]) -> Box:
    return Box(range(*corners[:2]), range(*corners[2:]))
