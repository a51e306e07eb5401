"""Random initial weights as a function of the seed, the parameter's name and the position in it."""

import numpy as np
import torch
import xxhash
from torch import Tensor

from meshwright.spec.params import Box, Shapes, whole_box

# Each tile has a stream of its own, so that a rank draws little more than its slice.
_TILE_ROWS, _TILE_COLUMNS = 64, 512


class NormalWeights:
    """transformers' recipe for a Llama: normal matrices, norm weights of one, biases of zero."""

    def __init__(self, shapes: Shapes, std: float, seed: int) -> None:
        self._shapes, self._std, self._seed = shapes, std, seed

    def __call__(self, name: str, box: Box) -> Tensor:
        shape = self._shapes[name]
        if len(shape) == 1:
            return torch.full(box.shape, 0.0 if name.endswith(".bias") else 1.0)
        values = np.empty(box.shape, dtype=np.float32)
        # A row of stacked matrices is a whole expert.
        height, width = (_TILE_ROWS, _TILE_COLUMNS) if len(shape) == 2 else (1, _TILE_ROWS * _TILE_COLUMNS)
        for shared in box.tiles(height, width):
            row, column = shared.rows.start // height * height, shared.columns.start // width * width
            tile = Box(range(row, row + height), range(column, column + width)).overlap(whole_box(shape))
            # numpy, because torch's CPU generator keeps 32 bits of a seed, and a large model's tiles would repeat.
            generator = np.random.default_rng(xxhash.xxh3_128_intdigest(f"{self._seed}/{name}/{row}/{column}".encode()))
            values[shared.within(box)] = generator.standard_normal(tile.shape, dtype=np.float32)[shared.within(tile)]
        return torch.from_numpy(values) * self._std
