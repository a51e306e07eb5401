"""Dropout whose mask is a hash of global coordinates. No layout can change it, and no state needs saving."""

from typing import NamedTuple

import torch
import xxhash
from torch import Tensor

_LOW_32 = 0xFFFF_FFFF


class Dropout(NamedTuple):
    probability: float
    token_keys: Tensor
    """One per row of the tensor to be dropped from."""


def _mix(x: Tensor) -> Tensor:
    """A bijection on 32 bits, held in int64. Both multipliers are below 2**31, so nothing overflows."""
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & _LOW_32
    x = ((x ^ (x >> 15)) * 0x735A2D97) & _LOW_32
    return x ^ (x >> 15)


def token_keys(seed: int, step: int, site: str, samples: Tensor, positions: Tensor) -> Tensor:
    """A key for each token, from its row in the global batch and its position in the whole sequence."""
    salt = xxhash.xxh3_64_intdigest(f"{seed}/{step}/{site}".encode())
    return _mix(_mix(_mix(samples ^ (salt & _LOW_32)) ^ (salt >> 32)) ^ _mix(positions))


def drop(x: Tensor, dropout: Dropout | None) -> Tensor:
    """On [tokens, channels]. It is its own backward."""
    if dropout is None:
        return x
    channels = _mix(torch.arange(x.shape[1], device=x.device))
    kept = _mix(dropout.token_keys[:, None] ^ channels) >= int(dropout.probability * 2**32)
    return x * kept / (1 - dropout.probability)
