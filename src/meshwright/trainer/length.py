"""How long a run is, where its settings say it in tokens or in epochs."""

import bisect
import math
from collections.abc import Callable
from fractions import Fraction

from meshwright.checkpoint.manifest import RunState
from meshwright.config.settings import RunConfig, TrainSettings
from meshwright.data.sample.mixture import Mixture
from meshwright.data.sample.stream import Stream
from meshwright.errors import InputError

_TOO_MANY_STEPS = 2**31


def run_length(config: RunConfig, samples: Mixture, saved: RunState | None) -> tuple[int, int]:
    """The last step, and the tokens that the run will then have trained on. A budget ends with the step that meets it.

    What came before the checkpoint counts as it was trained, whatever the batch and the sequence length were.
    """
    train, stream, tokens_done = config.train, Stream.of(config, samples), 0
    if saved:
        stream, tokens_done = stream.resumed(saved.step, saved.data, {}), _tokens_done(saved, samples)

    def tokens_by(step: int) -> int:
        return tokens_done + stream.trained_by(step) * samples.seq_len

    steps = train.steps
    if train.tokens:
        steps = _first_step(train, stream, tokens_by, train.tokens)
    elif train.epochs:
        if saved and stream.position and saved.data.seq_len != samples.seq_len:
            raise InputError(
                f"train.epochs counts samples, and those before step {saved.step} had data.seq_len="
                f"{saved.data.seq_len}. With another length, give train.tokens or train.steps."
            )
        steps = _first_step(train, stream, stream.position_after, epoch_samples(train.epochs, samples))
    return steps, tokens_by(steps)


def epoch_samples(epochs: float, samples: Mixture) -> int:
    # As written: the float 1.1 is a little more than eleven tenths.
    return math.ceil(Fraction(str(epochs)) * samples.per_epoch)


def _first_step(train: TrainSettings, stream: Stream, done_by: Callable[[int], int], budget: int) -> int:
    step = bisect.bisect_left(range(_TOO_MANY_STEPS), budget, lo=stream.step, key=done_by)
    if step == _TOO_MANY_STEPS:
        raise InputError(f"{train.length} takes over 2**31 steps. Lower it, or raise train.global_batch.")
    return step


def _tokens_done(saved: RunState, samples: Mixture) -> int:
    """Counted back from the end that the checkpoint's own settings had."""
    train, seq_len = saved.settings["train"], saved.data.seq_len
    if not (length := saved.settings.get("run", {}).get("resolved_length")):
        # An earlier release kept only the last batch size.
        return saved.step * int(train["global_batch"]) * seq_len
    steps, tokens = map(int, length)
    skips, ramp = saved.settings["data"]["skip_steps"], train["batch_ramp"]
    rest = Stream(samples, train["global_batch"], skips, saved.step, skipped=saved.data.skipped, batch_ramp=ramp)
    return tokens - rest.trained_by(steps) * seq_len
