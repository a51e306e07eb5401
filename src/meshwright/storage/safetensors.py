"""The header of a safetensors file, so that one can be written without all of it in memory."""

import json
import math
from collections.abc import Mapping
from typing import NamedTuple

FLOAT_TYPES = {4: "F32", 2: "BF16"}


class TensorHeader(NamedTuple):
    shape: tuple[int, ...]
    dtype: str = "F32"
    item_bytes: int = 4

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.item_bytes


def safetensors_header(tensors: Mapping[str, TensorHeader], **metadata: str) -> bytes:
    """To be followed by the tensors' bytes, in that order and without gaps."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    offset = 0
    for name, tensor in tensors.items():
        entries[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [offset, offset + tensor.size]}
        offset += tensor.size
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
