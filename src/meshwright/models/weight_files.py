"""The files of a model's weights: finding them, and reading a tensor from safetensors or from torch's pickles."""

import functools
import os
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from meshwright.config.files import read_json_object
from meshwright.errors import InputError
from meshwright.spec.params import Box
from meshwright.storage.files import P, Place, files_under
from meshwright.storage.objects import ObjectPath

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
# In transformers' order of preference, each with what to download.
FORMATS = {SINGLE_FILE: "model*.safetensors", "pytorch_model.bin": "pytorch_model*.bin"}
_MAIN_NAMES = [name for single in FORMATS for name in (single, f"{single}.index.json")]
_FLOAT_TYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_SIGN = re.compile(
    r"(?i).*\.(safetensors|bin|pt|pth|ckpt|gguf|h5|msgpack|onnx|npz|distcp|nemo|ot|tflite|keras|pdi?params|engine)(\..*)?"
    r"|(model|weights|checkpoint).*\.(tar|tgz|gz|zip|zst|pkl|npy)"
    r"|latest(_checkpointed_iteration\.txt|\.txt)?|trainer_state\.json|adapter_config\.json"
)
# Further down, a .bin or an .npz is as likely to be data.
_DEEP_SIGN = re.compile(
    r"(?i).*\.(safetensors|pt|pth|ckpt|gguf|onnx|distcp|incomplete)|.*model.*\.bin|(?-i:_(CHECKPOINT_)?METADATA)"
)
_DEEPEST = 4


class StoredTensor(NamedTuple):
    path: Path
    key: str
    """Its name in the file."""
    shape: tuple[int, ...]
    dtype: str
    is_float: bool

    @property
    def is_pickled(self) -> bool:
        return self.path.suffix == ".bin"

    def read(self, box: Box) -> Tensor:
        rows, columns = (slice(span.start, span.stop) for span in box)
        if self.is_pickled:
            return _unpickled(self.path)[self.key].reshape(*self.shape[:1] or (1,), -1)[rows, columns].clone()
        # The file is opened for each read, so that the pages of earlier reads leave.
        with safe_open(self.path, framework="pt") as file:
            stored = file.get_slice(self.key)
            if len(self.shape) == 2:
                return stored[rows, columns]  # type: ignore[no-any-return]
            values: Tensor = stored[rows] if self.shape else file.get_tensor(self.key)
            return values.reshape(len(box.rows), -1)[:, columns]

    def whole(self) -> Tensor:
        if self.is_pickled:
            return _unpickled(self.path)[self.key].clone(memory_format=torch.contiguous_format)
        with safe_open(self.path, framework="pt") as file:
            return file.get_tensor(self.key)  # type: ignore[no-any-return]


def sign_of_weights(folder: P) -> P | None:
    """In any format or state, so that weights which cannot be read are refused instead of replaced by random ones."""
    if isinstance(folder, ObjectPath):
        held = files_under(folder)
        return next((folder / n for n in held if _SIGN.fullmatch(n.parts[0]) or _DEEP_SIGN.fullmatch(n.name)), None)
    names: list[str]
    for inner, folders, names in os.walk(folder):
        depth = len(Path(inner).relative_to(folder).parts)
        # Our own runs, and Python's environments.
        if depth and {"events.jsonl", "pyvenv.cfg"} & {*names}:
            folders.clear()
            continue
        pattern = _DEEP_SIGN if depth else _SIGN
        if found := next(filter(pattern.fullmatch, sorted(names + ([] if depth else folders))), None):
            return Path(inner, found)
        folders[:] = sorted(name for name in folders if depth < _DEEPEST and name != ".git")
    return None


def _main_file(folder: Path) -> Path | None:
    return next((folder / name for name in _MAIN_NAMES if os.path.lexists(folder / name)), None)


def has_readable_weights(folder: Place) -> bool:
    if isinstance(folder, ObjectPath):
        return any((folder / name).is_file() for name in _MAIN_NAMES)
    return _main_file(folder) is not None


def list_tensors(folder: Path) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for path in _files(folder):
        for tensor in tensors_in(path):
            if twin := tensors.get(tensor.key):
                raise InputError(f"{tensor.key} is in both {twin.path} and {path}. Keep one of them.")
            tensors[tensor.key] = tensor
    return tensors


def _files(folder: Path) -> list[Path]:
    if not (main := _main_file(folder)):
        sign = sign_of_weights(folder)
        if (
            sign
            and sign.parent != folder
            and has_readable_weights(sign.parent)
            and (sign.parent / "config.json").exists()
        ):
            advice = f"For the weights in {sign.parent}, give that folder as model.source"
        else:
            advice = "Finish the download, or save the model with transformers' save_pretrained"
        raise InputError(
            f"{folder} has {f'{sign.relative_to(folder)}, but ' if sign else ''}no {' or '.join(FORMATS)}, and no "
            f"index of either. {advice}. To start from random weights, set model.init=random."
        )
    if main.suffix != ".json":
        return [main]
    names, suffix = read_json_object(main).get("weight_map"), Path(main.name.removesuffix(".index.json")).suffix
    if not isinstance(names, dict) or not all(
        isinstance(name, str) and Path(name).name == name and name.endswith(suffix) for name in names.values()
    ):
        raise InputError(f"{main}: weight_map must map each tensor to the name of a {suffix} file beside it.")
    files = [folder / name for name in sorted(set(names.values()))]
    if absent := next((path for path in files if not path.exists()), None):
        raise InputError(f"{absent} is missing. Fetch it or, if {main.name} is left from other weights, delete that.")
    return files


def tensors_in(path: Path) -> Iterator[StoredTensor]:
    if path.suffix == ".bin":
        for key, tensor in _unpickled(path).items():
            yield StoredTensor(path, key, tuple(tensor.shape), str(tensor.dtype), tensor.dtype in _FLOAT_TYPES.values())
        return
    try:
        with safe_open(path, framework="pt") as file:
            for key in file.keys():  # noqa: SIM118
                shape, dtype = file.get_slice(key).get_shape(), file.get_slice(key).get_dtype()
                yield StoredTensor(path, key, tuple(shape), dtype, dtype in _FLOAT_TYPES)
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"{path} is missing, cut short or not safetensors ({error}). Fetch it again; Git needs `git lfs pull`."
        ) from error


@functools.lru_cache(maxsize=1)
def _unpickled(path: Path) -> dict[str, Tensor]:
    """Mapped, and not read, unless it has the format from before torch 1.6."""
    try:
        with warnings.catch_warnings(action="ignore"):
            held = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # The unpickler raises whatever the bytes lead it to.
        # torch's own text advises turning the safe loader off.
        if named := re.search(r"GLOBAL ([\w.]+)", str(error)):
            raise InputError(
                f"{path} names the code {named[1]}, and only torch's weights-only loader is used. "
                "Where you trust the file, save its state_dict alone."
            ) from None
        reason = error.strerror if isinstance(error, OSError) else type(error).__name__
        raise InputError(
            f"{path} is missing, cut short, or not what the weights-only loader reads ({reason}). Fetch it again, or "
            "save its state_dict with torch.save's defaults."
        ) from error
    if not isinstance(held, Mapping):
        raise InputError(f"{path} holds a {type(held).__name__}. Save the model's state_dict.")
    for key, value in held.items():
        if not (isinstance(key, str) and isinstance(value, Tensor) and value.layout == torch.strided and value.is_cpu):
            raise InputError(f"{path}: {key!r} is not a dense tensor with values. Save the model's state_dict alone.")
    return {key: value.detach() for key, value in held.items()}


def close_pickles() -> None:
    """The last one stays in memory between reads."""
    _unpickled.cache_clear()
