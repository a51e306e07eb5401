"""Putting a box of a parameter together on rank 0, from whichever ranks hold its pieces."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from meshwright.comm.mesh import Mesh
from meshwright.spec.shard import Box, Shard


class Assembler:
    """A reader that all ranks call together. Only rank 0's result means anything."""

    def __init__(self, mesh: Mesh, unique_pieces: Iterable[tuple[Shard, Box, Tensor]]) -> None:
        self._mesh = mesh
        self._pieces: dict[str, list[tuple[Box, Tensor]]] = defaultdict(list)
        for shard, box, values in unique_pieces:
            self._pieces[shard.name].append((box, values))

    def __call__(self, name: str, wanted: Box) -> Tensor:
        whole = torch.zeros(wanted.shape, device=self._mesh.device)
        for box, values in self._pieces[name]:
            if (shared := box.overlap(wanted)).size:
                whole[shared.within(wanted)] = values[shared.within(box)]
        # Exactly one rank holds each element. Summed as integers with zeros, its bits arrive unchanged.
        self._mesh.world.reduce_to_first(whole.view(torch.int32), "export").wait()
        return whole
