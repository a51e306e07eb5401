"""The learning rate as a pure function of the step, so that a resumed run has no scheduler to restore."""

import math

from meshwright.config.settings import OptimizerSettings

_FINAL_FRACTION = 0.1
_WSD_DECAY_SHARE = 0.2


def learning_rate(settings: OptimizerSettings, step: int, steps: int) -> float:
    """For `step` from 1 to `steps`: a linear warm-up to the peak, then the schedule, which ends on the last step."""
    if step <= settings.warmup_steps:
        return settings.lr * step / settings.warmup_steps
    last_at_peak = max(1, settings.warmup_steps)
    if settings.schedule == "wsd":
        last_at_peak = max(last_at_peak, steps - (settings.decay_steps or math.ceil(_WSD_DECAY_SHARE * steps)))
    if settings.schedule == "constant" or step <= last_at_peak:
        return settings.lr
    progress = (step - last_at_peak) / (steps - last_at_peak)
    height = (1 + math.cos(math.pi * progress)) / 2 if settings.schedule == "cosine" else 1 - progress
    floor = _FINAL_FRACTION if settings.final_lr_fraction is None else settings.final_lr_fraction
    return settings.lr * (floor + (1 - floor) * height)
