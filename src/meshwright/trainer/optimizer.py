"""AdamW on the part of each bucket that this rank owns."""

from collections.abc import Sequence

import torch
from torch.optim.adamw import adamw

from meshwright.parallel.bucket import Bucket
from meshwright.spec.settings import OptimizerSettings


class AdamW:
    """torch's fused kernel on flat buffers. The step count is the run's own, so the two cannot drift apart."""

    def __init__(self, buckets: Sequence[Bucket], settings: OptimizerSettings) -> None:
        self._buckets, self._settings = buckets, settings
        self.exp_avg = [torch.zeros_like(bucket.master) for bucket in buckets]
        self.exp_avg_sq = [torch.zeros_like(bucket.master) for bucket in buckets]

    def update(self, step: int, lr: float, skip: torch.Tensor) -> None:
        """`skip` is a boolean on the device, so that the host need not wait to learn it."""
        found_inf = skip.float()
        settings = self._settings
        for bucket, exp_avg, exp_avg_sq in zip(self._buckets, self.exp_avg, self.exp_avg_sq, strict=True):
            steps_done = bucket.master.new_full((), step - 1)
            adamw(
                [bucket.master],
                [bucket.owned_grad],
                [exp_avg],
                [exp_avg_sq],
                [],
                [steps_done],
                fused=True,
                found_inf=found_inf,
                amsgrad=False,
                maximize=False,
                lr=lr,
                beta1=settings.betas[0],
                beta2=settings.betas[1],
                eps=settings.eps,
                weight_decay=0.0 if bucket.plan.holds_vectors else settings.weight_decay,
            )
            bucket.publish_master()
