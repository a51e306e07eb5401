"""The header of a safetensors file, for writers that stream: the library wants a whole file's tensors in memory."""

import json
import math
from collections.abc import Mapping

_TYPE_NAMES = {4: "F32", 2: "BF16"}


def safetensors_header(shapes: Mapping[str, tuple[int, ...]], item_bytes: int, **metadata: str) -> bytes:
    """To be followed by the tensors' bytes, in the order of `shapes` and without gaps."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    offset = 0
    for name, shape in shapes.items():
        end = offset + math.prod(shape) * item_bytes
        entries[name] = {"dtype": _TYPE_NAMES[item_bytes], "shape": shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
