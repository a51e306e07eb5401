"""When to validate, and on how many samples. Neither depends on the layout."""

import math
from typing import NamedTuple

from meshwright.config.settings import RunConfig
from meshwright.errors import InputError

_MOST_BY_DEFAULT = 10
_DEFAULT_SHARE_OF_WORK = 0.1
# A forward pass is a third of a step's arithmetic.
_FORWARD_SHARE = 1 / 3


class ValidationPlan(NamedTuple):
    every: int
    last_step: int
    samples: int
    available: int

    def is_due(self, step: int) -> bool:
        return step % self.every == 0 or step == self.last_step

    def __str__(self) -> str:
        when = f"every {self.every:,} step(s) and at the end" if self.every < self.last_step else "at the end"
        return f"Validating {when}, on {self.samples:,} of {self.available:,} samples."


def check_validation_settings(config: RunConfig) -> None:
    for key in ("validate_every", "validation_samples"):
        if getattr(config.train, key) and not config.data.validation:
            raise InputError(f"train.{key} has no effect without data.validation. Set that, or leave this out.")


def plan_validation(config: RunConfig, available: int) -> ValidationPlan:
    train = config.train
    samples = train.validation_samples or available
    if samples > available:
        raise InputError(
            f"train.validation_samples={samples}, and data.validation has only {available} samples of this length. "
            "Leave the setting out to use them all."
        )
    cost_in_steps = _FORWARD_SHARE * samples / train.global_batch
    usual = math.ceil(max(train.steps / _MOST_BY_DEFAULT, cost_in_steps / _DEFAULT_SHARE_OF_WORK))
    return ValidationPlan(train.validate_every or usual, train.steps, samples, available)
