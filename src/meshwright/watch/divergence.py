"""A loss that has left its best level, or its first, and stays up. A spike comes back by itself, and this does not."""

import itertools
import math
import statistics
from collections import deque
from typing import NamedTuple

from meshwright.watch.finding import Finding

_LEVEL_STEPS, _LAST_STEPS, _NOISE_STEPS = 10, 3, 64
# In 3,000 level steps, the highest median of ten lies about 2.6 standard deviations of one step above the lowest.
_DEVIATIONS = 3.25
# A rise must exceed the noise and both of these. A new warm-up lifts a pretrained model's loss by less.
_LEAST_RISE, _LEAST_SHARE = 0.4, 0.12
# The first loss is one step's, and a divergence from it makes its own noise, so that counts only within these bounds.
_ABOVE_FIRST, _FAR_ABOVE_FIRST = (0.25, 0.05), (1.0, 0.25)


class _Best(NamedTuple):
    level: float
    step: int
    margin: float
    """From the noise as it was then."""


class DivergenceWatcher:
    """It sees the steps since the data or the model last changed. Losses alone decide, so a restart can replay."""

    def __init__(self) -> None:
        self._losses: deque[float] = deque(maxlen=_NOISE_STEPS)
        self._first, self._best = (0, math.inf), _Best(math.inf, 0, 0.0)
        self._last_good_step, self.has_diverged = 0, False
        self.rising_since: int | None = None
        """The first step of a rise that has come halfway to a divergence, until the loss is back."""

    def see(self, step: int, loss: float, is_last: bool = False) -> Finding | None:
        if not self._losses:
            self._first, self._last_good_step = (step, loss), step
        self._losses.append(loss)
        recent, turn = list(self._losses)[-_LEVEL_STEPS:], None
        if len(recent) == _LEVEL_STEPS:
            level = statistics.median(recent)
            if level < self._best.level:
                self._best = _Best(level, step, max(_LEAST_RISE, _LEAST_SHARE * level, _DEVIATIONS * self._noise()))
            turn = self._judge(step, level, min(recent))
        # The median follows only five steps later, and a save may prune before then.
        if loss > min(self._first[1], self._best.level + self._best.margin) + _FAR_ABOVE_FIRST[0]:
            self.rising_since = self._last_good_step
        if is_last and len(recent) > 1 and not self.has_diverged:
            lowest = min(recent[1:][-_LAST_STEPS:])
            return self._judge(step, lowest, lowest) or turn
        return turn

    def _judge(self, step: int, level: float, lowest: float) -> Finding | None:
        (first_step, first), best = self._first, self._best
        near, far = (max(rise, share * first) for rise, share in (_ABOVE_FIRST, _FAR_ABOVE_FIRST))
        over_first = (lowest - first) / min(max(near, _DEVIATIONS * self._noise()), far)
        over_best = (level - best.level) / best.margin if best.margin else 0.0
        # In a wild swing even the lowest is no guide.
        rise = max(over_first, over_best, (level - first) / (first + far))
        if rise <= 0.25:
            self._last_good_step, self.rising_since = max(first_step, step - _LEVEL_STEPS), None
        elif rise > 0.5:
            self.rising_since = self._last_good_step
        if rise > 1 and not self.has_diverged:
            self.has_diverged = True
            was = f"{first:.4g} at step {first_step}" if first < best.level else f"{best.level:.4g} at step {best.step}"
            advice = "Branch from a checkpoint before the rise, with a lower optimizer.lr."
            message = f"The run has diverged: its loss is about {level:.4g} at step {step}, and was {was}. {advice}"
            return Finding("divergence", "warning", message, step)
        if rise <= 0.25 and self.has_diverged:
            self.has_diverged = False
            return Finding("recovery", "info", f"The loss has come back to about {level:.4g} by step {step}.", step)
        return None

    def _noise(self) -> float:
        """A standard deviation, from the differences between neighbours, which a trend hardly moves."""
        return 0.89 * statistics.fmean(abs(b - a) for a, b in itertools.pairwise(self._losses))
