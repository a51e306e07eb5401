"""Replicas that must be equal bit for bit: a rotating sample in every step, and all of them before a save."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from meshwright.comm.mesh import Mesh
from meshwright.ops.device import to_device
from meshwright.parallel.bucket import Bucket
from meshwright.watch.finding import Corruption, name_ranks

STEPS_TO_COVER_ALL = 16


class _Replica(NamedTuple):
    kind: str
    bucket: Bucket
    values: Tensor


class ReplicaWatcher:
    def __init__(
        self, mesh: Mesh, buckets: Sequence[Bucket], state: Mapping[str, Sequence[Tensor]], store: dist.Store
    ) -> None:
        """All ranks construct it together. Only `state` needs watching: working weights are remade from it."""
        self._mesh, self._store = mesh, store
        self._groups = (mesh.replica, mesh.expert_replica, mesh.tp, mesh.kv, mesh.tied)
        held = [_Replica(kind, *pair) for kind, buffers in state.items() for pair in zip(buckets, buffers, strict=True)]
        self._replicas = [
            [
                r
                for r in held
                if group.size > 1 and (group is r.bucket.replica or r.bucket.plan.replicated_over == group.name)
            ]
            for group in self._groups
        ]
        firsts = to_device(torch.tensor([[group.ranks[0] for group in self._groups]]), mesh.device)
        self._firsts = mesh.world.all_gather(firsts, "replicas").wait().cpu().numpy()

    def checksums(self, step: int | None) -> Tensor:
        """One for each group, still on the device: of this step's sample, or with None of everything."""
        sums = torch.zeros(len(self._groups), dtype=torch.int64, device=self._mesh.device)
        for column, replicas in enumerate(self._replicas):
            for number, (kind, bucket, values) in enumerate(replicas):
                # Norm weights are tiny, and are where a missing sum shows.
                always = kind == "weight" and bucket.plan.holds_vectors
                if step is None or always or (number - step) % STEPS_TO_COVER_ALL == 0:
                    # As integers, so that any one flipped bit changes the sum.
                    sums[column] += values.view(torch.int64).sum()
        return sums

    def check_everything(self, step: int) -> None:
        self.check(self._mesh.world.all_gather(self.checksums(None)[None], "replicas").wait().cpu().numpy(), step)

    def check(self, checksums: NDArray[np.int64], step: int) -> None:
        """`checksums` has a row for each rank. All ranks call this."""
        differs = checksums != np.take_along_axis(checksums, self._firsts, axis=0)
        if not differs.any():
            return
        rows, columns = differs.nonzero()
        groups = [
            (column, np.flatnonzero(self._firsts[:, column] == self._firsts[row, column]))
            for row, column in zip(rows[:64], columns[:64], strict=True)
        ]
        # The largest group has the best chance of a majority.
        column, members = max(groups, key=lambda group: len(group[1]))
        ((usual, votes),) = Counter(checksums[members, column].tolist()).most_common(1)
        odd = [int(rank) for rank in members if checksums[rank, column] != usual]
        witness = next(int(rank) for rank in members if checksums[rank, column] == usual)
        tensors = self._differing_tensors(int(column), odd[0], witness)
        who = (
            f"{name_ranks(odd)} against the other {votes}"
            if 2 * votes > len(members)
            else f"ranks {witness} and {odd[0]}"
        )
        cause = (
            "One tensor alone points to a flipped bit: suspect that device."
            if len(tensors) == 1
            else f"{len(tensors)} tensors differ, which points to a gradient that was not summed over the group."
        )
        raise Corruption(
            "drift",
            f"After step {step}, replicas in a {self._groups[column].name} group differ: {who}, in {tensors[0]} or its "
            f"moments. {cause} Nothing of this was saved; run the same command to go on from the last checkpoint.",
            step,
        )

    def _differing_tensors(self, column: int, *ranks: int) -> list[str]:
        """A parameter's weights and moments count as one, since each update mixes them."""
        if self._mesh.rank in ranks:
            sums: Counter[str] = Counter()
            for _, bucket, values in self._replicas[column]:
                for param, box, offset in bucket.plan.pieces(bucket.span):
                    sums[param.name] += int(values[offset : offset + box.size].view(torch.int16).sum())
            self._store.set(f"replica/{self._mesh.rank}", json.dumps(sums))
        first, second = (json.loads(self._store.get(f"replica/{rank}")) for rank in ranks)
        return [name for name in first if first[name] != second[name]] or ["the padding of a bucket"]
