"""Files of token ids. Their type comes from a header, an index or metadata, and otherwise from data.token_dtype."""

import math
import re
import struct
from tokenize import TokenError

import numpy as np
from numpy.lib.format import read_array_header_1_0, read_array_header_2_0

from meshwright.config.files import read_text
from meshwright.data.read.formats import refuse_lfs_pointer
from meshwright.data.read.megatron import INTEGER_TYPES, beside, megatron_shard
from meshwright.data.read.shards import Shard, Stamp
from meshwright.errors import InputError
from meshwright.retries import retried
from meshwright.storage.files import Place

USUAL_DTYPE = "uint16"
_HOW_TO_SAVE = "Save one 1-D array of integer token ids with numpy.save."
_HEAD_BYTES = 4096
# llm.c's header is 256 int32: a magic number, a version and the count of tokens.
_LLM_C, _LLM_C_BYTES = struct.Struct("<3i"), 1024
_LLM_C_TOKENS = {(20240520, 1), (20240801, 7)}
_LLM_C_MAGICS = {20240326, 20240327, 20240328, 20240520, 20240522, 20240527, 20240801, 20240803}
# lit-gpt's packed files: a magic word, a version, Megatron's code of the type and the count of tokens.
_PACKED = struct.Struct("<7sQBQ")
_NO_IDS = {
    rb"PK\x03\x04|\x80[\x04\x05]\x95|\x80\x02\x8a\x0a": "is an archive or a pickle. Save its ids with numpy.save",
    rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd": "is compressed, and cannot be read in place. Unpack it",
}
_LITDATA_CHUNK = re.compile(r"chunk-\d+-\d+(\.\w+)?\.bin")
# The high half of an id below a million, read as a token of its own, is at most this.
_HIGH_HALF = 15
_FEWEST_JUDGED = 32


@retried
def open_shard(path: Place, token_dtype: str | None) -> Shard:
    suffix = path.suffix.lower()
    try:
        if suffix == ".idx" or (suffix == ".bin" and beside(path, ".idx").exists()):
            return megatron_shard(path)
        stamp = Stamp.of(path.stat())
        with path.open("rb", buffering=0) as file:
            head = file.read(_HEAD_BYTES)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or path}: {error.strerror}.") from error
    if head.startswith(np.lib.format.MAGIC_PREFIX[: len(head)]) and (head or suffix == ".npy"):
        return npy_shard(path)
    refuse_lfs_pointer(path, head)
    for magic, problem in _NO_IDS.items():
        if re.match(magic, head):
            raise InputError(f"{path} {problem}.")
    if _LITDATA_CHUNK.fullmatch(path.name):
        raise InputError(f"{path} is a chunk of litdata, which has offsets among its tokens. {_HOW_TO_SAVE}")
    if described := _described(path, head):
        dtypes, offset, count = described
        for dtype in dtypes:
            if offset + count * np.dtype(dtype).itemsize == stamp.size:
                return Shard(path.absolute(), count, dtype, offset, stamp)
        raise InputError(f"{path} has {stamp.size:,} bytes, which do not fit its {count:,} tokens. Copy it again.")
    return _bare_shard(path, head, stamp, token_dtype or USUAL_DTYPE)


def _described(path: Place, head: bytes) -> tuple[list[str], int, int] | None:
    """The types that the file may have, its first token's offset, and its count of tokens."""
    magic, version, count = _LLM_C.unpack_from(head.ljust(_LLM_C.size, b"\0"))
    if (magic, version) in _LLM_C_TOKENS:
        # Forks write uint32 under the magic number of uint16. Only the size tells.
        return ["<u2", "<u4"] if version == 1 else ["<u4"], _LLM_C_BYTES, count
    if magic in _LLM_C_MAGICS:
        raise InputError(f"{path} is a file of llm.c that holds no token stream. Leave it out with a glob.")
    word, version, code, count = _PACKED.unpack_from(head.ljust(_PACKED.size, b"\0"))
    if word == b"LITPKDS":
        return [INTEGER_TYPES[code]] if version == 1 and code in INTEGER_TYPES else [], _PACKED.size, count
    if path.suffix.lower() == ".ds" and (metadata := path.with_name(f"{path.name}.metadata")).exists():
        # datatrove writes "tokenizer|bytes of a token" and the count. Early releases had only uint16.
        if not (match := re.match(r".*?(?:\|([24]))?\n(\d{1,18})\b", read_text(metadata))):
            raise InputError(f"{metadata} is not datatrove's. Delete it, and set data.token_dtype.")
        return [f"<u{match[1] or 2}"], 0, int(match[2])
    return None


def _bare_shard(path: Place, head: bytes, stamp: Stamp, name: str) -> Shard:
    """Too wide a type shows as ids outside the vocabulary. Too narrow a one would train, on twice the tokens."""
    dtype = np.dtype(name).newbyteorder("<")
    if stamp.size % dtype.itemsize:
        raise InputError(
            f"{path} has no header, and its {stamp.size:,} bytes are no whole number of {name}. "
            "Set data.token_dtype to its type, or copy the file again."
        )
    # The high half of a negative id, such as an ignored label, is -1.
    first = np.frombuffer(head, f"<u{dtype.itemsize}")
    low, high = first[::2], np.where(first[1::2] == np.iinfo(first.dtype).max, 0, first[1::2])
    is_judged = len(first) >= _FEWEST_JUDGED and dtype.itemsize < 8 and low.any()
    if is_judged and high.max() <= (_HIGH_HALF if low.max() > 4 * _HIGH_HALF else 0):
        wider = {1: "uint16", 2: "uint32"}.get(dtype.itemsize, "int64")
        raise InputError(
            f"{path} has no header, and read as {name} every second id is 0 or nearly, as the halves of wider ids "
            f"would be. Set data.token_dtype={wider}. If those are the ids, save them with numpy.save."
        )
    return Shard(path.absolute(), stamp.size // dtype.itemsize, dtype.str, 0, stamp, is_bare=True)


@retried
def npy_shard(path: Place) -> Shard:
    try:
        stamp = Stamp.of(path.stat())
        # Unlike numpy.load, this has no path that unpickles or unzips.
        with path.open("rb", buffering=0) as file:
            is_old = np.lib.format.read_magic(file) == (1, 0)
            shape, _, dtype = (read_array_header_1_0 if is_old else read_array_header_2_0)(file)
            offset = file.tell()
        if (extra_bytes := stamp.size - offset - math.prod(shape) * dtype.itemsize) < 0 or min(shape, default=0) < 0:
            raise ValueError(f"its {stamp.size:,} bytes do not hold the shape {shape}")
        if dtype.hasobject:
            raise ValueError("it holds Python objects")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, OverflowError, SyntaxError, TokenError) as error:
        raise InputError(f"{path} is not a complete .npy file of numbers ({error}). {_HOW_TO_SAVE}") from error
    if dtype.kind not in "iu":
        raise InputError(f"{path} holds {dtype} values. {_HOW_TO_SAVE}")
    if len(shape) != 1:
        raise InputError(f"{path} has shape {shape}. Flatten it with array.reshape(-1) and save it again.")
    if extra_bytes:
        raise InputError(f"{path} has {extra_bytes} more bytes after its array. {_HOW_TO_SAVE}")
    return Shard(path.absolute(), shape[0], dtype.str, offset, stamp)
