"""The loss and the gradient norm, against their own recent past."""

import math
import statistics
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from meshwright.watch.finding import Finding

WINDOW = 64
_SHORTEST_HISTORY, _SHORTEST_HISTORY_AT_RESUME = 20, 5
_DEVIATIONS = 8
# A steady curve has a tiny spread, so a spike must also stand this many times above the median.
_FACTORS = {"loss": 1.3, "grad_norm": 5.0}
_NAMES = {"loss": "loss", "grad_norm": "gradient norm"}
# Below this a loss is memorised text, where one new sample is many times the median.
_SMALLEST_LOSS_RISE = 0.5
_QUIET_STEPS = 10
# bf16 on another layout differs by far less.
_REDONE_TOLERANCE = 0.02


class CurveWatcher:
    def __init__(self, history: Iterable[Mapping[str, Any]], undone: Mapping[int, Mapping[str, Any]]) -> None:
        """`history` is the metrics up to the checkpoint; `undone` is those after it, which are to be repeated."""
        self._history = deque(history, maxlen=WINDOW)
        self._undone, self._just_resumed = dict(undone), bool(self._history)
        self._quiet_until = 0

    def see(self, line: Mapping[str, Any], batch_number: int) -> Iterator[Finding]:
        step, before = line["step"], self._undone.pop(line["step"], None)
        if before and not math.isclose(before["loss"], line["loss"], rel_tol=_REDONE_TOLERANCE, abs_tol=0.01):
            self._undone.clear()
            message = f"Step {step} had loss {before['loss']:.4f} before the restart, and has {line['loss']:.4f} now."
            yield Finding("resume_jump", "warning", f"{message} The resumed run is not the run that was saved.")
        elif step >= self._quiet_until:
            for key in _FACTORS:
                if (median := self._usual_value_if_spike(key, line[key])) is not None:
                    self._quiet_until = step + _QUIET_STEPS
                    message = (
                        f"The {_NAMES[key]} of step {step} is {line[key]:.4g}, against a recent median of {median:.4g}"
                    )
                    if self._just_resumed:
                        yield Finding(
                            "resume_jump", "warning", f"{message} before the resume. Did the data or a setting change?"
                        )
                    else:
                        advice = f"`meshwright batch` shows its data, and data.skip_steps={batch_number} passes over it"
                        yield Finding("spike", "warning", f"{message}. {advice}. If it recurs, lower optimizer.lr.")
                    break
        self._history.append(line)
        self._just_resumed = False

    def _usual_value_if_spike(self, key: str, value: float) -> float | None:
        if len(self._history) < (_SHORTEST_HISTORY_AT_RESUME if self._just_resumed else _SHORTEST_HISTORY):
            return None
        past = [line[key] for line in self._history]
        median = statistics.median(past)
        if value <= _FACTORS[key] * median or (key == "loss" and value < median + _SMALLEST_LOSS_RISE):
            return None
        # The median absolute deviation, scaled to a normal distribution's standard deviation.
        spread = 1.48 * statistics.median(abs(earlier - median) for earlier in past)
        return median if value > median + _DEVIATIONS * spread else None


def check_first_loss(loss: float, vocab: int, source: str) -> Iterator[Finding]:
    """For pretrained weights."""
    if loss > 0.9 * math.log(vocab):
        yield Finding(
            "pretrained_loss",
            "warning",
            f"The loss of step 1 is {loss:.3f}, and random weights would give {math.log(vocab):.3f}. Either {source} "
            "is untrained, or the data was not tokenized with its tokenizer.",
        )
