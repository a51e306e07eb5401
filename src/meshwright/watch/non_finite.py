"""Where a loss or a gradient that is not finite came from. The update has been skipped on every rank."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from meshwright.comm.mesh import Mesh
from meshwright.ops.device import to_device
from meshwright.parallel.bucket import Bucket
from meshwright.watch.finding import Corruption, name_ranks

# From the evidence that is nearest to the cause to the farthest.
_EVIDENCE = ("in its weights", "in its own gradient, before the sum over data ranks", "in its gradient")


def explain_non_finite(mesh: Mesh, buckets: Sequence[Bucket], store: dist.Store, step: int, what: str) -> Corruption:
    """All ranks call this."""
    level, tensor = _own_evidence(buckets)
    own = to_device(torch.tensor([level]), mesh.device)
    levels = mesh.world.all_gather(own, "non-finite").wait().tolist()
    message = f"Step {step} has {what}, so its update was skipped."
    if (nearest := min(levels)) < len(_EVIDENCE):
        ranks = [rank for rank, found in enumerate(levels) if found == nearest]
        if mesh.rank == ranks[0]:
            store.set("non-finite", tensor)
        where = f"{_EVIDENCE[nearest]}: {store.get('non-finite').decode()}"
        message += f" It shows on {name_ranks(ranks)}; rank {ranks[0]} has it {where}."
    advice = "Lower optimizer.lr, or raise optimizer.warmup_steps. If a rerun passes this step, suspect the device."
    return Corruption("non_finite", f"{message} {advice}", step)


def _own_evidence(buckets: Sequence[Bucket]) -> tuple[int, str]:
    for bucket in buckets:
        if name := _first_not_finite(bucket, bucket.master):
            return 0, name
    # The backward pass meets the last bucket first.
    for bucket in reversed(buckets):
        if not bucket.unreduced_sum.isfinite():
            return 1, _first_not_finite(bucket, bucket.owned_grad) or f"the bucket of {bucket.plan.params[0].name}"
    for bucket in reversed(buckets):
        if name := _first_not_finite(bucket, bucket.owned_grad):
            return 2, name
    return len(_EVIDENCE), ""


def _first_not_finite(bucket: Bucket, owned: Tensor) -> str | None:
    pieces = bucket.plan.pieces(bucket.span)
    return next((param.name for param, box, at in pieces if not owned[at : at + box.size].isfinite().all()), None)
