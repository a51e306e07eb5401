"""Clipping and AdamW, on the part of each bucket that this rank owns."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from meshwright.config.settings import OptimizerSettings
from meshwright.ops.device import to_device
from meshwright.ops.update import StepScalars, adamw_pass
from meshwright.parallel.bucket import Bucket

# As in torch.nn.utils.clip_grad_norm_.
_CLIP_EPS = 1e-6


class AdamW:
    """torch's fused kernel on flat buffers. The step count is the run's own, so the two cannot drift apart."""

    def __init__(self, buckets: Sequence[Bucket], settings: OptimizerSettings) -> None:
        self._buckets, self._settings = buckets, settings
        self.exp_avg = [torch.zeros_like(bucket.owned_grad) for bucket in buckets]
        """Muon keeps its momentum here too."""
        self.exp_avg_sq = [torch.zeros_like(b.owned_grad[: 0 if b.plan.key.rule == "muon" else None]) for b in buckets]

    def update(self, step: int, lr: float, grad_norm: Tensor, skip: Tensor) -> None:
        """`skip` is a boolean on the device, so that the host need not wait to learn it."""
        found_inf, settings = skip.float(), self._settings
        grad_divisor = self.grad_divisor(grad_norm) if settings.clip else None
        for bucket, (exp_avg, exp_avg_sq), weight_decay in self._each_bucket():
            # The operator itself: torch.optim's wrapper imports the compiler, which costs every rank a second.
            torch._fused_adamw_(
                [bucket.master],
                [bucket.owned_grad],
                [exp_avg],
                [exp_avg_sq],
                [],
                [bucket.master.new_full((), step)],
                grad_scale=grad_divisor,
                found_inf=found_inf,
                amsgrad=False,
                maximize=False,
                lr=lr,
                beta1=settings.betas[0],
                beta2=settings.betas[1],
                eps=settings.eps,
                weight_decay=weight_decay,
            )
            bucket.publish_master()

    def grad_divisor(self, grad_norm: Tensor) -> Tensor:
        if not self._settings.clip:
            return torch.ones_like(grad_norm, dtype=torch.float32)
        return ((grad_norm + _CLIP_EPS) / self._settings.clip).clamp(min=1).float()

    def _each_bucket(self) -> Iterator[tuple[Bucket, tuple[Tensor, Tensor], float]]:
        """That Adam updates, with its moments and its weight decay."""
        for bucket, exp_avg, exp_avg_sq in zip(self._buckets, self.exp_avg, self.exp_avg_sq, strict=True):
            if bucket.plan.key.rule in ("adamw", "adam"):
                yield bucket, (exp_avg, exp_avg_sq), self._settings.weight_decay * (bucket.plan.key.rule == "adamw")


class OnePassAdamW(AdamW):
    """The same update, which also refreshes the working weights and clears the gradients while it is there."""

    def update(self, step: int, lr: float, grad_norm: Tensor, skip: Tensor) -> None:
        betas, eps = self._settings.betas, self._settings.eps
        rate, first, second = to_device(torch.tensor([lr, *(1 - beta**step for beta in betas)]), skip.device)
        scalars = StepScalars(rate, first, second, self.grad_divisor(grad_norm), skip)
        for bucket, moments, weight_decay in self._each_bucket():
            weights = None if bucket.owned_weights is bucket.master else bucket.owned_weights
            adamw_pass(bucket.master, bucket.owned_grad, moments, weights, scalars, betas, eps, weight_decay)
            bucket.owned_grad_is_zero = True
            bucket.weights_changed()
