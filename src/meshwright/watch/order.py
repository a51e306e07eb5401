"""Data that is seen twice. It is judged by sample numbers, because equal tokens may be the data's own nature."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from meshwright.data.sample.mixture import Mixture
from meshwright.data.sample.samples import Samples
from meshwright.watch.finding import Corruption, Finding

_COMPARED = 64
# Two fair shuffles of this many samples agree once in 479 million.
_FEWEST_SAMPLES = 12
_ALWAYS_ANNOUNCED = 10


def check_epochs(mixture: Mixture, positions: range, step: int) -> Iterator[Finding]:
    own_positions = map(range, mixture.counts(positions.start), mixture.counts(positions.stop))
    for samples, own in zip(mixture.sources, own_positions, strict=True):
        if own:
            yield from _check_epoch(samples, own, step, f" of {samples.corpus.source}" * (len(mixture.sources) > 1))


def _check_epoch(samples: Samples, positions: range, step: int, of_source: str) -> Iterator[Finding]:
    size, epoch = samples.per_epoch, samples.place_after(positions.stop).epoch
    if epoch == samples.place_after(positions.start).epoch:
        return
    begins = f"Step {step} begins epoch {epoch + 1}{of_source}"
    this, previous = (samples.order(each, np.arange(min(size, _COMPARED))) for each in (epoch, epoch - 1))
    if size >= _FEWEST_SAMPLES and np.array_equal(this, previous):
        raise Corruption("data_repeat", f"{begins} in the same order as the epoch before.", step)
    if epoch < _ALWAYS_ANNOUNCED or (epoch + 1).bit_count() == 1:
        yield Finding("epoch", "info", f"{begins}: the data is seen again, in a new order.", step)


def position_mismatch(last_line: Mapping[str, Any], step: int, position: int) -> str | None:
    """The metrics are a witness, apart from the checkpoint, to how far the data had come."""
    if last_line["step"] != step or last_line.get("data_position", position) == position:
        return None
    return (
        f"The checkpoint of step {step} resumes the data at sample {position}, and the run had come to "
        f"{last_line['data_position']}. Batches would repeat or be skipped."
    )
