"""What follows from where a rank's tokens stand in the global batch: their rotations, masks and dropout."""

import math

import torch
from torch import Tensor

from meshwright.models.llama.rope import Rope
from meshwright.models.llama.spec import Llama
from meshwright.ops.device import to_device
from meshwright.ops.dropout import Dropout, token_keys
from meshwright.ops.rope import Rotation
from meshwright.parallel.block import MicroBatch, Rank
from meshwright.parallel.context import Mask
from meshwright.spec.partition import zigzag_positions


class Positions:
    def __init__(self, rank: Rank) -> None:
        assert isinstance(rank.model, Llama)
        self._model, self._mesh, self._tensor, self._masks = rank.model, rank.mesh, rank.tensor, rank.masks
        self._dropout, self._seed = rank.dropout, rank.seed
        self._tables: dict[int, tuple[Tensor, Rotation]] = {}
        self._whole_tables: dict[int, Rotation] = {}

    def rotation(self, batch: MicroBatch) -> Rotation:
        if batch.documents is None:
            return self._for_length(batch.seq_len)[1]
        if batch.seq_len not in self._whole_tables:
            self._whole_tables[batch.seq_len] = self._table(torch.arange(batch.seq_len), batch.seq_len)
        cos, sin, unrotated = self._whole_tables[batch.seq_len]
        return Rotation(cos[batch.documents.positions], sin[batch.documents.positions], unrotated)

    def mask(self, batch: MicroBatch, window: int | None) -> Mask:
        return self._masks.of(len(batch.rows), batch.seq_len, batch.documents, window)

    def dropout(self, batch: MicroBatch, site: str) -> Dropout | None:
        if not self._dropout or batch.step is None:
            return None
        positions = self._for_length(batch.seq_len)[0]
        samples = torch.arange(batch.rows.start, batch.rows.stop, device=positions.device)
        keys = token_keys(self._seed, batch.step, site, samples[:, None], positions)
        return Dropout(self._dropout, self._tensor.own_rows(keys.flatten()))

    def _for_length(self, seq_len: int) -> tuple[Tensor, Rotation]:
        if seq_len not in self._tables:
            ring, device = self._mesh.cp, self._mesh.device
            positions = torch.tensor(zigzag_positions(seq_len, ring.size, ring.index))
            self._tables[seq_len] = to_device(positions, device), self._table(positions, seq_len)
        return self._tables[seq_len]

    def _table(self, positions: Tensor, seq_len: int) -> Rotation:
        model = self._model
        # Both q and k are multiplied by the table, so the scores get the square of this.
        gain = math.sqrt(model.attention_multiplier * model.head_dim**0.5) if model.attention_multiplier else 1.0
        return rotation_table(model.rope, model.head_dim, positions, self._mesh.device, seq_len, gain)


def rotation_table(
    rope: Rope, head_dim: int, positions: Tensor, device: torch.device, seq_len: int = 0, gain: float = 1.0
) -> Rotation:
    """The angles are fp32 whatever the precision: that is what published weights were trained with."""
    channels = int(head_dim * rope.fraction)
    angles = positions.float()[:, None, None] * _frequencies(rope, channels, seq_len)
    cos, sin = (wave.mul_(gain * rope.amplitude).to(device) for wave in (angles.cos(), angles.sin()))
    return Rotation(cos, sin, head_dim - channels)


def _frequencies(rope: Rope, channels: int, seq_len: int) -> Tensor:
    periods = rope.theta ** (torch.arange(0, channels, 2, dtype=torch.float32) / channels)
    frequencies, (few, many) = 1.0 / periods, rope.turns
    match rope.kind:
        case "longrope":
            return 1.0 / (torch.tensor(rope.divisors[seq_len > rope.original_positions]) * periods)
        case "llama3":
            turns = rope.original_positions / (2 * math.pi / frequencies)
            unchanged = ((turns - few) / (many - few)).clamp(0, 1)
        case "yarn":
            # YaRN's ramp is linear in the channel's number, where Llama 3's is in its turns.
            first, last = (
                channels / 2 * math.log(rope.original_positions / (2 * math.pi * n), rope.theta) for n in (many, few)
            )
            if rope.whole_channels:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, channels - 1)
            unchanged = 1 - ((torch.arange(channels // 2) - first) / (last - first or 1e-3)).clamp(0, 1)
        case _:
            return frequencies / rope.factor
    return (1 - unchanged) * frequencies / rope.factor + unchanged * frequencies
