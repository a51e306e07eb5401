"""The squared length of a large gradient."""

import torch
from torch import Tensor

from meshwright.spec.buckets import ALIGNMENT


def sum_of_squares(flat: Tensor) -> Tensor:
    """An fp64 scalar, for a length that is a multiple of the buckets' alignment."""
    # The CPU kernel adds in one long fp32 chain, which loses digits, so it gets short rows. CUDA's adds in a tree.
    norms: Tensor = torch.linalg.vector_norm(flat[None] if flat.is_cuda else flat.view(-1, ALIGNMENT), dim=1)
    return norms.double().square().sum()
