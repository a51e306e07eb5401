"""The safetensors weights of a Hugging Face folder: checked against the config, then read slice by slice."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from meshwright.config.files import read_json_object
from meshwright.errors import InputError
from meshwright.models.llama.spec import EMBEDDING, OUTPUT, parameter_shapes
from meshwright.spec.model import ModelSpec
from meshwright.spec.params import Box, whole_box

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
WEIGHT_FILES = ("model*.safetensors", INDEX_FILE)
_OTHER_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack")
_FLOAT_TYPES = ("F64", "F32", "F16", "BF16")
_COMPARE_ELEMENTS = 2**22


@dataclass(frozen=True)
class PretrainedWeights:
    files: dict[str, Path]
    """By tensor name."""

    def __call__(self, name: str, box: Box) -> Tensor:
        if name == EMBEDDING and name not in self.files:
            name = OUTPUT
        # Opened for each read, so that the pages of earlier reads leave this process.
        with safe_open(self.files[name], framework="pt") as file:
            stored = file.get_slice(name)
            rows, columns = (slice(span.start, span.stop) for span in box)
            values: Tensor = stored[rows, columns] if len(stored.get_shape()) == 2 else stored[rows]
            return values.reshape(box.shape)


def has_weights(folder: Path) -> bool:
    """In any format, so that weights which cannot be read are refused instead of replaced by random ones."""
    return (folder / INDEX_FILE).exists() or any(path.suffix in _OTHER_WEIGHT_SUFFIXES for path in folder.iterdir())


def open_pretrained(folder: Path, model: ModelSpec) -> PretrainedWeights:
    """The folder must hold exactly the tensors that the config describes."""
    expected = parameter_shapes(model)
    allowed = expected | {OUTPUT: expected[EMBEDDING]}
    files: dict[str, Path] = {}
    for path in _weight_files(folder):
        for name, (shape, dtype) in _read_header(path).items():
            # Early Llama files store the rotary frequencies, which follow from the config.
            if name.endswith("rotary_emb.inv_freq"):
                continue
            if name in files:
                raise InputError(f"{name} is in both {files[name]} and {path}. Keep one of them.")
            if name in allowed and dtype not in _FLOAT_TYPES:
                raise InputError(
                    f"{path}: {name} is stored as {dtype}. Quantized weights are not implemented: use the model's "
                    "fp32, bf16 or fp16 files."
                )
            if shape != allowed.get(name, shape):
                raise InputError(f"{path}: {name} has shape {list(shape)}, and config.json says {list(allowed[name])}.")
            files[name] = path
    # A tied matrix is stored under either of its names: safetensors' own save_model keeps the output layer's.
    present = {*files, EMBEDDING} if model.tied and OUTPUT in files else files
    if missing := [name for name in expected if name not in present]:
        raise InputError(f"{folder} lacks {_some(missing)}. Complete the files, or set model.init=random.")
    if extra := [name for name in files if name not in allowed]:
        raise InputError(f"{folder} holds {_some(extra)}, for which config.json has no place. Correct one of the two.")
    weights = PretrainedWeights(files)
    if model.tied and OUTPUT in files and EMBEDDING in files:
        bands = whole_box(expected[EMBEDDING]).bands(_COMPARE_ELEMENTS)
        if not all(torch.equal(weights(OUTPUT, band), weights(EMBEDDING, band)) for band in bands):
            raise InputError(f"{folder}: {OUTPUT} differs from {EMBEDDING}. Set tie_word_embeddings to false.")
    return weights


def _weight_files(folder: Path) -> list[Path]:
    if (folder / SINGLE_FILE).exists():
        return [folder / SINGLE_FILE]
    if not (folder / INDEX_FILE).exists():
        raise InputError(
            f"{folder} has no {SINGLE_FILE} or {INDEX_FILE}. Meshwright reads safetensors and never unpickles a "
            "file: convert the weights, or set model.init=random."
        )
    names = read_json_object(folder / INDEX_FILE).get("weight_map")
    if not isinstance(names, dict) or not all(isinstance(n, str) and Path(n).name == n for n in names.values()):
        raise InputError(f"{folder / INDEX_FILE}: weight_map must map each tensor to the name of a file beside it.")
    return [folder / name for name in sorted(set(names.values()))]


def _read_header(path: Path) -> dict[str, tuple[tuple[int, ...], str]]:
    try:
        with safe_open(path, framework="pt") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            return {name: (tuple(stored.get_shape()), stored.get_dtype()) for name, stored in slices.items()}
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path} is missing, cut short or not safetensors ({error}). Fetch it again.") from error


def _some(names: Collection[str]) -> str:
    shown = ", ".join(list(names)[:3])
    return shown if len(names) <= 3 else f"{shown} and {len(names) - 3} more tensors"
