"""Samples as a step reads them: the tokens, the loss mask, and the boundaries that attention does not cross."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Rows(NamedTuple):
    """Samples, each array as [samples, seq_len + 1]."""

    tokens: NDArray[np.int64]
    counted: NDArray[np.bool_]
    """Whether the loss counts the token's prediction. Nothing predicts the first."""
    starts: NDArray[np.bool_] | None
    """Whether attention and positions restart at the token. None where they never do."""


def starts_after(tokens: NDArray[np.int64], end_id: int) -> NDArray[np.bool_]:
    """The tokens of text that follow the end of a document."""
    starts = np.zeros(tokens.shape, dtype=bool)
    starts[:, 1:] = tokens[:, :-1] == end_id
    return starts
