"""A global batch that grows by a schedule. Batches are numbered from 1, as `data.skip_steps` counts them."""

import math
from collections.abc import Sequence
from itertools import pairwise


class BatchSizes:
    """The sequences in each batch: those of the ramp's `size:last step` entries, and then the global batch."""

    def __init__(self, global_batch: int, ramp: Sequence[str] = ()) -> None:
        entries = [(int(size), int(last)) for size, _, last in (entry.partition(":") for entry in ramp)]
        self.sizes = [*(size for size, _ in entries), global_batch]
        self._lasts = [0, *(last for _, last in entries)]
        if any(a >= b for numbers in (self.sizes, self._lasts) for a, b in pairwise(numbers)):
            raise ValueError(
                f"batch_ramp={','.join(ramp)} must grow in size and in step, and stay below "
                f"global_batch={global_batch}. {RAMP_SPELLING}"
            )

    @property
    def ramp_steps(self) -> int:
        return self._lasts[-1]

    @property
    def unit(self) -> int:
        """The largest number that divides every size."""
        return math.gcd(*self.sizes)

    def of(self, number: int) -> int:
        return self.between(number - 1, number)

    def between(self, after: int, last: int) -> int:
        """The sequences of the batches from number `after + 1` to `last`."""
        spans = zip(self.sizes, pairwise([*self._lasts, max(last, self.ramp_steps)]), strict=True)
        return sum(size * max(0, min(stop, last) - max(start, after)) for size, (start, stop) in spans)


RAMP_SPELLING = "For 64 sequences up to step 500 and 128 up to step 2000, write 64:500,128:2000"
