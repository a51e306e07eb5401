"""One rank's share of a step's batch."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from meshwright.comm.mesh import Mesh
from meshwright.data.mixture import Mixture
from meshwright.data.samples import digest
from meshwright.kernels.device import to_device
from meshwright.parallel.block import MicroBatch
from meshwright.spec.partition import even_share, zigzag_positions


@dataclass(frozen=True)
class Batch:
    step: int
    micro_batches: Sequence[MicroBatch]
    global_tokens: int
    """The labels that count, over all ranks."""


def read_batch(mesh: Mesh, samples: Mixture, positions: range, step: int) -> tuple[Batch, int]:
    """This rank's rows of the global batch at `positions` of the training stream, and their digest."""
    rows = even_share(len(positions), mesh.layout.dp, mesh.dp_index)
    sequences = samples.read(positions[rows.start : rows.stop])
    ids = torch.from_numpy(sequences)
    micro_batches = cut_micro_batches(mesh, ids[:, :-1], ids[:, 1:], rows, step)
    return Batch(step, micro_batches, len(positions) * samples.seq_len), digest(sequences, rows.start)


def cut_micro_batches(mesh: Mesh, tokens: Tensor, labels: Tensor, rows: range, step: int) -> list[MicroBatch]:
    """`tokens` and `labels` are [sequences, seq_len] on the host, and are those `rows` of the global batch."""
    seq_len, size = tokens.shape[1], mesh.layout.micro_batch
    positions = torch.tensor(zigzag_positions(seq_len, mesh.cp.size, mesh.cp.index))
    tokens, labels = to_device(torch.stack([tokens, labels])[:, :, positions], mesh.device)
    shares = (slice(start, start + size) for start in range(0, len(rows), size))
    return [
        MicroBatch(tokens[share].flatten(), labels[share].flatten(), seq_len, rows[share], step) for share in shares
    ]
