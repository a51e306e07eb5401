"""Under the document mask, a rank's work depends on its documents. That must not pass for a slow device."""

import numpy as np
from numpy.typing import NDArray

from meshwright.spec.model import ModelSpec

# What a FLOP of attention costs on an H100 against one of a matrix product, rounded so as to excuse too much.
_VARIABLE_LENGTH_COST, _DENSE_COST = 3.0, 1.5


def relative_load(model: ModelSpec, seq_len: int, keys_per_query: NDArray[np.float64]) -> NDArray[np.float64]:
    """The most that a layer should take, against one without the mask."""
    matrices, per_key = model.layer_matmul_parameters, 2 * model.heads * model.head_dim
    unmasked = matrices + _DENSE_COST * per_key * seq_len / 2
    return (matrices + _VARIABLE_LENGTH_COST * per_key * keys_per_query) / unmasked
