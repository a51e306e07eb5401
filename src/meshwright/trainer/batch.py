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
from meshwright.parallel.documents import DocumentFinder
from meshwright.spec.partition import even_share, zigzag_positions


@dataclass(frozen=True)
class Batch:
    step: int
    micro_batches: Sequence[MicroBatch]
    global_tokens: int
    """The labels that count, over all ranks."""

    @property
    def attended_pairs(self) -> int:
        """On this rank, under the document mask. Without that it is 0."""
        return sum(batch.documents.attended_pairs for batch in self.micro_batches if batch.documents)


def read_batch(
    mesh: Mesh, samples: Mixture, positions: range, step: int, mask_at: int | None = None
) -> tuple[Batch, int]:
    """This rank's rows of the global batch at `positions` of the training stream, and their digest."""
    rows = even_share(len(positions), mesh.layout.dp, mesh.dp_index)
    sequences = samples.read(positions[rows.start : rows.stop])
    ids = torch.from_numpy(sequences)
    micro_batches = cut_micro_batches(mesh, ids[:, :-1], ids[:, 1:], rows, step, mask_at)
    return Batch(step, micro_batches, len(positions) * samples.seq_len), digest(sequences, rows.start)


def cut_micro_batches(
    mesh: Mesh, tokens: Tensor, labels: Tensor, rows: range, step: int | None, mask_at: int | None = None
) -> list[MicroBatch]:
    """`tokens` and `labels` are [sequences, seq_len] on the host, and are those `rows` of the global batch.

    `mask_at` is the token that ends a document, where attention is to stop there.
    """
    seq_len, size = tokens.shape[1], mesh.layout.micro_batch
    positions = torch.tensor(zigzag_positions(seq_len, mesh.cp.size, mesh.cp.index))
    own_tokens, own_labels = to_device(torch.stack([tokens, labels])[:, :, positions], mesh.device)
    finder = None if mask_at is None else DocumentFinder(mask_at, seq_len, mesh.cp, mesh.device)
    micro_batches = []
    for share in (slice(start, start + size) for start in range(0, len(rows), size)):
        documents = finder.find(tokens[share].numpy()) if finder else None
        ids = own_tokens[share].flatten(), own_labels[share].flatten()
        micro_batches.append(MicroBatch(*ids, seq_len, rows[share], step, documents))
    return micro_batches
