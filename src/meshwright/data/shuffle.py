"""The order of an epoch: a keyed permutation that is computed, never stored.

Resumed runs depend on every value that this module returns, so its constants and arithmetic must not change.
"""

import numpy as np
import xxhash
from numpy.typing import NDArray

# A network of few bits mixes slowly, so it gets more rounds and more bits than a cipher's textbook minimum.
_ROUNDS = 12
_MIN_BITS = 4


def permute(indices: NDArray[np.int64], count: int, seed: int, epoch: int) -> NDArray[np.int64]:
    """Where the permutation of range(count) that belongs to (seed, epoch) sends each of `indices`."""
    if indices.size and not 0 <= indices.min() <= indices.max() < count:
        raise ValueError(f"Indices must lie in range({count}).")
    bits = max(_MIN_BITS, (count - 1).bit_length())
    keys = [np.uint64(xxhash.xxh3_64_intdigest(f"{seed},{epoch},{i}".encode())) for i in range(_ROUNDS)]
    values = _feistel(indices.astype(np.uint64), bits, keys)
    # Cycle walking: following a value until it is back in range keeps the map a bijection.
    while (outside := values >= np.uint64(count)).any():
        values[outside] = _feistel(values[outside], bits, keys)
    return values.astype(np.int64)


def _feistel(values: NDArray[np.uint64], bits: int, keys: list[np.uint64]) -> NDArray[np.uint64]:
    """A bijection of range(2**bits). The halves may differ by one bit."""
    low_bits, high_bits = np.uint64(bits // 2), np.uint64(bits - bits // 2)
    low_mask, high_mask = np.uint64(2 ** int(low_bits) - 1), np.uint64(2 ** int(high_bits) - 1)
    for key in keys:
        low = values & low_mask
        high = (values >> low_bits) ^ (_mix(low ^ key) & high_mask)
        values = np.bitwise_or(low << high_bits, high)
    return values


def _mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The finalizer of SplitMix64."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
