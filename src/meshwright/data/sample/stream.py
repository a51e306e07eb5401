"""A run's batches: the positions of the mixture that each step trains on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from meshwright.config.batch_ramp import BatchSizes
from meshwright.config.data_sources import Source
from meshwright.config.settings import RunConfig
from meshwright.config.values import step_range
from meshwright.data.sample.mixture import Interleaving, Mixture
from meshwright.data.sample.state import DataState, Leg, Place, Spans


def _count(spans: Spans) -> int:
    return sum(last - first + 1 for first, last in spans)


@dataclass(frozen=True)
class Stream:
    """From `step` on, which is the number of steps done."""

    samples: Mixture
    global_batch: int
    skip_steps: Sequence[str] = ()
    step: int = 0
    position: int = 0
    skipped: Spans = ()
    batch_ramp: Sequence[str] = ()
    """It goes by `batch_number`, so that passing over some batches leaves all others as they were."""

    @classmethod
    def of(cls, config: RunConfig, samples: Mixture) -> Self:
        """From the run's beginning."""
        return cls(samples, config.train.global_batch, config.data.skip_steps, batch_ramp=config.train.batch_ramp)

    def resumed(self, step: int, state: DataState, places: dict[str, Place]) -> Self:
        is_same_mixture = (state.fingerprint, state.proportions) == (self.samples.fingerprint, self.samples.proportions)
        position = state.position if is_same_mixture else 0
        samples = self.samples.resumed(position, places)
        return replace(self, samples=samples, step=step, position=position, skipped=state.skipped)

    def batch_number(self, step: int) -> int:
        """The step that would train on that step's batch if none were ever passed over. data.skip_steps counts so."""
        return step + _count(self.skipped_by(step))

    def skipped_by(self, step: int) -> Spans:
        skipped, counted_to = self.skipped, self.step + _count(self.skipped)
        number = step + _count(skipped)
        for skip in self._skips:
            ahead = range(max(skip.start, counted_to + 1), skip.stop)
            if ahead and ahead.start <= number:
                skipped, number, counted_to = (*skipped, (ahead[0], ahead[-1])), number + len(ahead), ahead[-1]
        return skipped

    def position_after(self, step: int) -> int:
        return self.position + self._sizes.between(self.step + _count(self.skipped), self.batch_number(step))

    def positions(self, step: int) -> range:
        return range((end := self.position_after(step)) - self.batch_size(step), end)

    def batch_size(self, step: int) -> int:
        return self._sizes.of(self.batch_number(step))

    def trained_by(self, step: int) -> int:
        """The samples of the steps after `self.step`, up to that one."""
        passed_over = (self._sizes.between(a - 1, b) for a, b in self.skipped_by(step)[len(self.skipped) :])
        return self.position_after(step) - self.position - sum(passed_over)

    @cached_property
    def _sizes(self) -> BatchSizes:
        return BatchSizes(self.global_batch, self.batch_ramp)

    @cached_property
    def _skips(self) -> list[range]:
        return sorted(map(step_range, self.skip_steps), key=lambda skip: skip.start)


def infer_places(state: DataState, seed: int, named: Sequence[Source], mixture: Mixture) -> dict[str, Place]:
    """For a state that has one position for all its sources. `named` are those, with their paths made absolute.

    It keeps no fingerprint of a single source of several. So where the sources have changed, one is known by its path,
    and its count by its share. Of equal shares the largest count is taken, which may skip a sample and repeats none.
    """
    weights = [int(weight) for weight in state.proportions.split(":")]
    counts, corpora = Interleaving(weights).counts(state.position), [source.corpus for source in mixture.sources]
    if len(weights) == 1:
        drawn = {state.fingerprint: (state.position, state.tokens)}
    elif state.fingerprint == mixture.fingerprint:
        in_order = sorted(corpora, key=lambda corpus: corpus.fingerprint)
        drawn = {corpus.fingerprint: (count, corpus.tokens) for corpus, count in zip(in_order, counts, strict=True)}
    else:
        drawn, by_path = {}, {corpus.path: corpus for corpus in corpora}
        for path, weight in named:
            if corpus := by_path.get(path):
                share = (
                    weight / math.fsum(each.weight or 0 for each in named) if weight else corpus.tokens / state.tokens
                )
                _, count = max(
                    (-abs(w / sum(weights) - share), count) for w, count in zip(weights, counts, strict=True)
                )
                drawn[corpus.fingerprint] = count, corpus.tokens
    places = {}
    for fingerprint, (count, tokens) in drawn.items():
        if count and (per_epoch := (tokens - 1) // state.seq_len):
            epoch, index = divmod(count - 1, per_epoch)
            places[fingerprint] = Place(epoch, (Leg(state.seq_len, seed, index + 1),))
    return places
