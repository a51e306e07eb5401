"""The safetensors weights of a Hugging Face folder: checked against the config, then read slice by slice."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from meshwright.config.files import read_json_object
from meshwright.errors import InputError
from meshwright.models.wrapped.spec import Wrapped
from meshwright.retries import retried
from meshwright.spec.model import ModelSpec
from meshwright.spec.params import Arrangement, Box, Shapes, Stored, whole_box

if TYPE_CHECKING:
    from meshwright.models.wrapped.files import Converter

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
WEIGHT_FILES = ("model*.safetensors", INDEX_FILE)
_OTHER_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack")
_FLOAT_TYPES = ("F64", "F32", "F16", "BF16")
_COMPARE_ELEMENTS = 2**22


class PretrainedWeights:
    def __init__(self, files: Mapping[str, Path], arrangement: Arrangement, model: ModelSpec) -> None:
        """`files` are by the name of a tensor."""
        self.files, self.arrangement, self._model = files, arrangement, model
        self._groups = {name: group for group in arrangement.trained for name in group.params}
        self._converted: dict[str, Tensor] = {}

    def __call__(self, name: str, box: Box) -> Tensor:
        group, shapes = self._groups[name], self._model.shapes
        if group.converted:
            if name not in self._converted:
                self._converted = self._convert(group)
            whole = whole_box(shapes[name])
            return self._converted[name].reshape(whole.shape)[box.within(whole)]
        first = sum(shapes[earlier][0] for earlier in group.params[: group.params.index(name)])
        return self.read(
            next(iter(group.tensors)), box._replace(rows=range(first + box.rows.start, first + box.rows.stop))
        )

    def read(self, tensor: str, box: Box) -> Tensor:
        """By its name in the files. They are opened for each read, so that the pages of earlier reads leave."""
        with safe_open(self.files[tensor], framework="pt") as file:
            stored = file.get_slice(tensor)
            rows, columns = (slice(span.start, span.stop) for span in box)
            if (dims := len(stored.get_shape())) == 2:
                return stored[rows, columns]  # type: ignore[no-any-return]
            values: Tensor = stored[rows] if dims else file.get_tensor(tensor)
            return values.reshape(len(box.rows), -1)[:, columns]

    def whole(self, tensor: str) -> Tensor:
        with safe_open(self.files[tensor], framework="pt") as file:
            return file.get_tensor(tensor)  # type: ignore[no-any-return]

    def fingerprint(self) -> str:
        """Of the first, the middle and the last row of each trained tensor. Any training changes some of them."""
        digest, stored = (
            xxhash.xxh3_64(),
            {n: s for group in self.arrangement.trained for n, s in group.tensors.items()},
        )
        for name, shape in sorted(stored.items()):
            whole = whole_box(shape)
            for row in sorted({0, len(whole.rows) // 2, len(whole.rows) - 1}):
                digest.update(
                    self.read(name, whole._replace(rows=range(row, row + 1))).float().contiguous().numpy().data
                )
        return digest.hexdigest()

    def buffers(self) -> dict[str, Tensor]:
        """The carried tensors that the text model reads, by their names in the module."""
        buffers: dict[str, Tensor] = {}
        for group in self.arrangement.carried:
            if any(name in self._model.buffers for name in group.params):
                buffers |= (
                    self._convert(group)
                    if group.converted
                    else {group.params[0]: self.whole(next(iter(group.tensors)))}
                )
        return buffers

    def _convert(self, group: Stored) -> dict[str, Tensor]:
        return converter_of(self._model).from_files({name: self.whole(name) for name in group.tensors})


def converter_of(model: ModelSpec) -> "Converter":
    """Only a wrapped module's files can need one."""
    from meshwright.models.wrapped.files import converter_for

    assert isinstance(model, Wrapped)
    return converter_for(model.origin)


def has_weights(folder: Path) -> bool:
    """In any format, so that weights which cannot be read are refused instead of replaced by random ones."""
    return (folder / INDEX_FILE).exists() or any(path.suffix in _OTHER_WEIGHT_SUFFIXES for path in folder.iterdir())


@retried
def open_pretrained(folder: Path, model: ModelSpec) -> PretrainedWeights:
    """The folder must hold exactly the tensors that the model has a place for."""
    files: dict[str, Path] = {}
    headers = {}
    for path in _weight_files(folder):
        for name, header in _read_header(path).items():
            if name in files:
                raise InputError(f"{name} is in both {files[name]} and {path}. Keep one of them.")
            files[name], headers[name] = path, header
    arrangement = model.arrange({name: shape for name, (shape, _) in headers.items()})
    trained, carried = (
        {name: shape for group in side for name, shape in group.tensors.items()} for side in arrangement
    )
    for name, (shape, dtype) in headers.items():
        if name in trained and dtype not in _FLOAT_TYPES:
            raise InputError(
                f"{files[name]}: {name} is stored as {dtype}. Quantized weights are not implemented: use the model's "
                "fp32, bf16 or fp16 files."
            )
        if shape != (expected := trained.get(name, carried.get(name, shape))):
            raise InputError(
                f"{files[name]}: {name} has shape {list(shape)}, and {model.described_by} says {list(expected)}."
            )
    if missing := [name for name in trained | carried if name not in files]:
        raise InputError(f"{folder} lacks {_some(missing)}. Complete the files, or set model.init=random.")
    # Early Llama files store the rotary frequencies, which follow from the config.
    files = {name: path for name, path in files.items() if name in carried or not name.endswith("rotary_emb.inv_freq")}
    if extra := [name for name in files if name not in trained and name not in carried]:
        raise InputError(
            f"{folder} holds {_some(extra)}, for which {model.described_by} has no place. Correct one of the two."
        )
    weights = PretrainedWeights(files, arrangement, model)
    for group in arrangement.trained:
        first, *others = group.tensors
        for other in () if group.converted else others:
            bands = whole_box(trained[first]).bands(_COMPARE_ELEMENTS)
            if not all(torch.equal(weights.read(other, band), weights.read(first, band)) for band in bands):
                remedy = "Set tie_word_embeddings to false" if model.described_by == "config.json" else "Untie them"
                raise InputError(f"{folder}: {other} differs from {first}, and the two are tied. {remedy}.")
    return weights


def open_carried(path: Path | None, trained: Shapes, model: ModelSpec) -> PretrainedWeights:
    """What a run keeps of its source once a checkpoint has the weights: their arrangement, and the carried tensors."""
    carried = {name: shape for name, (shape, _) in _read_header(path).items()} if path else {}
    return PretrainedWeights(dict.fromkeys(carried, path or Path()), model.arrange({**trained, **carried}), model)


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
