"""What follows from where a rank's tokens stand in the global batch: their rotations and their dropout."""

import torch

from meshwright.comm.mesh import Mesh
from meshwright.ops.device import to_device
from meshwright.ops.dropout import Dropout, token_keys
from meshwright.ops.rope import Rotation, rotation_table
from meshwright.parallel.block import MicroBatch
from meshwright.parallel.tensor import TensorParallel
from meshwright.spec.model import ModelSpec
from meshwright.spec.partition import zigzag_positions


class Positions:
    def __init__(self, model: ModelSpec, mesh: Mesh, tensor: TensorParallel, dropout: float, seed: int) -> None:
        self._model, self._mesh, self._tensor, self._dropout, self._seed = model, mesh, tensor, dropout, seed
        self._tables: dict[int, tuple[torch.Tensor, Rotation]] = {}
        self._whole_tables: dict[int, Rotation] = {}

    def rotation(self, batch: MicroBatch) -> Rotation:
        if batch.documents is None:
            return self._for_length(batch.seq_len)[1]
        if batch.seq_len not in self._whole_tables:
            self._whole_tables[batch.seq_len] = self._table(torch.arange(batch.seq_len))
        cos, sin = self._whole_tables[batch.seq_len]
        return Rotation(cos[batch.documents.positions], sin[batch.documents.positions])

    def dropout(self, batch: MicroBatch, site: str) -> Dropout | None:
        if not self._dropout or batch.step is None:
            return None
        positions = self._for_length(batch.seq_len)[0]
        samples = torch.arange(batch.rows.start, batch.rows.stop, device=positions.device)
        keys = token_keys(self._seed, batch.step, site, samples[:, None], positions)
        return Dropout(self._dropout, self._tensor.own_rows(keys.flatten()))

    def _for_length(self, seq_len: int) -> tuple[torch.Tensor, Rotation]:
        if seq_len not in self._tables:
            ring, device = self._mesh.cp, self._mesh.device
            positions = torch.tensor(zigzag_positions(seq_len, ring.size, ring.index))
            self._tables[seq_len] = to_device(positions, device), self._table(positions)
        return self._tables[seq_len]

    def _table(self, positions: torch.Tensor) -> Rotation:
        return rotation_table(self._model.rope, self._model.head_dim, positions, self._mesh.device)
