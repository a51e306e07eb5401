"""One process following the choices of experts that a layout made.

Rounding can turn a near tie either way. Left alone, each such token would move two experts' gradients by far more than
any tolerance, and the fault of a layout could not be told from that.
"""

import torch
from torch import Tensor

from meshwright.comm.mesh import Mesh
from meshwright.ops.device import to_device
from meshwright.parallel.block import MicroBatch
from meshwright.parallel.routing import Routing
from meshwright.spec.experts import Experts
from meshwright.spec.partition import zigzag_positions
from meshwright.trainer.verification_verdict import Pair


class Choices:
    def __init__(self, experts: Experts, sequences: int, seq_len: int) -> None:
        self._empty = torch.zeros(sequences * seq_len, experts.top_k, dtype=torch.int32)
        self._blocks, self._seq_len = experts.blocks, seq_len
        self._by_block: dict[int, Tensor] = {}
        self.agreement = Pair(0, 0)
        """How many choices the last follower would have made by itself, and how many there are."""

    def record(self, routing: Routing, mesh: Mesh) -> None:
        positions = torch.tensor(zigzag_positions(self._seq_len, mesh.cp.size, mesh.cp.index))

        def note(block: int, batch: MicroBatch, choice: Tensor) -> None:
            tokens = routing.own((torch.tensor(batch.rows)[:, None] * self._seq_len + positions).flatten())
            if block not in self._by_block:
                self._by_block[block] = self._empty.clone()
            self._by_block[block][tokens] = choice.cpu().int()

        routing.on_choice = note

    def gather(self, mesh: Mesh) -> None:
        """All ranks call this. Each token was routed by one of them."""
        for block in self._blocks:
            own = to_device(self._by_block.pop(block, self._empty).clone(), mesh.device)
            whole = mesh.world.reduce_to_first(own, "verify").wait().cpu()
            if mesh.rank == 0:
                self._by_block[block] = whole

    def impose(self, routing: Routing) -> None:
        def overrule(block: int, batch: MicroBatch, own: Tensor) -> Tensor:
            theirs = self._by_block[block][batch.rows.start * self._seq_len : batch.rows.stop * self._seq_len]
            same = int((theirs[:, :, None] == own.cpu()[:, None, :]).any(2).sum())
            self.agreement = Pair(self.agreement.split + same, self.agreement.unsplit + theirs.numel())
            return to_device(theirs.long(), own.device)

        self.agreement, routing.overrule = Pair(0, 0), overrule
