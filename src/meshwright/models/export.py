"""Writing a folder that transformers loads, one bounded band of one tensor at a time."""

import json
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from meshwright.errors import RunError
from meshwright.models.config_spelling import in_both_spellings
from meshwright.models.pretrained import PretrainedWeights
from meshwright.models.routing_bias import Biases, write_bias_file
from meshwright.models.source import PROCESSOR_FILES, ModelSource
from meshwright.models.weight_files import INDEX_FILE, SINGLE_FILE, close_pickles
from meshwright.models.wrapped.anatomy import Origin
from meshwright.models.wrapped.spec import Wrapped
from meshwright.parallel.bucket import Reader
from meshwright.spec.params import Shapes, Stored, whole_box
from meshwright.storage.files import Place, copy_file, copy_tree, durable_file
from meshwright.storage.safetensors import FLOAT_TYPES, TensorHeader, safetensors_header

FILE_BYTES = 5 * 10**9
CARRIED_FILE = "tensors.safetensors"
_BAND_ELEMENTS = 2**22


class Contents(NamedTuple):
    """What an export holds."""

    shapes: Shapes
    """Of the parameters."""
    groups: Sequence[Stored]
    origin: Origin | None = None
    """Of the model whose code converts any of the groups."""
    carried: Path | None = None
    """A folder that `write_carried` has filled."""
    routing_bias: Biases | None = None


def read_whole(read: Reader, name: str, shape: tuple[int, ...]) -> Tensor:
    """On the host. The device holds one band of it at a time."""
    box = whole_box(shape)
    whole = torch.empty(box.shape)
    for band in box.bands(_BAND_ELEMENTS):
        whole[band.within(box)] = read(name, band)
    return whole.view(shape)


def write_weights(folder: Place, contents: Contents, read: Reader, dtype: torch.dtype) -> None:
    """In one process."""
    files = WeightFiles(contents, read, dtype)
    files.write(folder)
    files.finish(folder)


class WeightFiles:
    """An export's safetensors files. Nothing is read until a file is written, so each may have another writer."""

    def __init__(self, contents: Contents, read: Reader, dtype: torch.dtype) -> None:
        self._contents, self._read, self._dtype = contents, read, dtype
        kind = FLOAT_TYPES[dtype.itemsize], dtype.itemsize
        entries = [
            _Entry({name: TensorHeader(shape, *kind) for name, shape in group.tensors.items()}, self._values_of(group))
            for group in contents.groups
        ]
        entries += _carried_entries(contents.carried, contents.routing_bias or {}) if contents.carried else []
        # The widest come first, so that every tensor is aligned.
        self._files = _into_files(sorted(entries, key=lambda entry: -next(iter(entry.headers.values())).item_bytes))

    def write(self, folder: Place, writer: int = 0, writers: int = 1) -> None:
        for name, entries in list(self._files.items())[writer::writers]:
            headers = {key: header for entry in entries for key, header in entry.headers.items()}
            write_tensors(folder / name, headers, (values for entry in entries for values in entry.values))

    def finish(self, folder: Place) -> None:
        """The index and the small files, once all writers are done."""
        entries = [(name, entry.headers) for name, held in self._files.items() for entry in held]
        weight_map = {key: name for name, headers in entries for key in headers}
        if others := {key: bias for key, bias in (self._contents.routing_bias or {}).items() if key not in weight_map}:
            write_bias_file(folder, others)
        for path in self._contents.carried.glob(PROCESSOR_FILES) if self._contents.carried else ():
            copy_file(path, folder / path.name)
        if len(self._files) > 1:
            total = sum(header.size for _, headers in entries for header in headers.values())
            write_json(folder / INDEX_FILE, {"metadata": {"total_size": total}, "weight_map": weight_map})

    def _values_of(self, group: Stored) -> Iterator[Tensor]:
        shapes = self._contents.shapes
        if group.converted:
            from meshwright.models.wrapped.files import converter_for

            params = {name: read_whole(self._read, name, shapes[name]) for name in group.params}
            tensors = converter_for(self._contents.origin).to_files(params, group.tensors)
            parts: Iterator[Tensor] = (tensors[name] for name in group.tensors)
        else:
            names = group.params * (1 if group.stacked else len(group.tensors))
            parts = (self._read(name, band) for name in names for band in whole_box(shapes[name]).bands(_BAND_ELEMENTS))
        for part in parts:
            if not (values := part.to("cpu", self._dtype)).isfinite().all():
                raise RunError(f"{group.params[0]} is not finite, so no model is written. Lower optimizer.lr.")
            yield values


def write_tensors(path: Place, headers: Mapping[str, TensorHeader], parts: Iterable[Tensor]) -> None:
    """A safetensors file. The `parts` are the tensors' elements in order, in pieces of any size."""
    with durable_file(path, sum(header.size for header in headers.values())) as file:
        file.write(safetensors_header(headers))
        for values in parts:
            file.write(values.contiguous().flatten().view(torch.uint8).numpy().data)


class _Entry(NamedTuple):
    headers: dict[str, TensorHeader]
    values: Iterator[Tensor]


def _carried_entries(folder: Path, biases: Biases) -> Iterator[_Entry]:
    with safe_open(folder / CARRIED_FILE, framework="pt") as file:
        for name in file.keys():  # noqa: SIM118
            # It is mapped, and not yet read.
            tensor, kind = file.get_tensor(name), file.get_slice(name).get_dtype()
            if name in biases:
                # In bf16 most of a bias's values would fall together.
                tensor, kind = torch.tensor(biases[name], dtype=torch.float32).view(tensor.shape), "F32"
            header = TensorHeader(tuple(tensor.shape), kind, tensor.element_size())
            yield _Entry({name: header}, iter([tensor]))


def _into_files(entries: Sequence[_Entry]) -> dict[str, list[_Entry]]:
    groups: list[list[_Entry]] = []
    room = -1
    for entry in entries:
        size = sum(header.size for header in entry.headers.values())
        if size > room:
            groups.append([])
            room = FILE_BYTES
        groups[-1].append(entry)
        room -= size
    names = [f"model-{number:05d}-of-{len(groups):05d}.safetensors" for number in range(1, len(groups) + 1)]
    return dict(zip(names if len(groups) > 1 else [SINGLE_FILE], groups, strict=True))


def write_carried(
    folder: Path, source: ModelSource, groups: Sequence[Stored], pretrained: PretrainedWeights | None
) -> None:
    """What training leaves as it is, so that an export needs nothing from outside the run's folder."""
    tensors = {}
    if pretrained:
        tensors = {name: pretrained.whole(name) for group in groups for name in group.tensors}
        close_pickles()
    else:
        from meshwright.models.wrapped.files import converter_for
        from meshwright.models.wrapped.skeleton import ConstructedWeights

        assert isinstance(source.spec, Wrapped)
        # With the seed of the skeleton, whose buffers the ranks train with.
        built, converter = ConstructedWeights(source.spec.origin, seed=0), converter_for(source.spec.origin)
        for group in groups:
            params = {name: built.whole(name) for name in group.params}
            stored = (
                converter.to_files(params, group.tensors)
                if group.converted
                else dict.fromkeys(group.tensors, params[group.params[0]])
            )
            tensors |= {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in stored.items()}
    try:
        save_file(tensors, folder / CARRIED_FILE)
    except SafetensorError as error:
        raise RunError(f"Cannot write {folder / CARRIED_FILE}: {error}") from error
    for path in source.folder.glob(PROCESSOR_FILES) if source.folder else ():
        shutil.copyfile(path, folder / path.name)


def write_description(
    folder: Place,
    config: Mapping[str, Any],
    generation_config: Mapping[str, Any] | None,
    tokenizer: Place | None,
    dtype: torch.dtype,
) -> None:
    """`config` is the source's own, so that nothing is lost in translation. It comes last: without it nothing loads."""
    if tokenizer:
        copy_tree(tokenizer, folder)
    if generation_config:
        write_json(folder / "generation_config.json", generation_config)
    if config:
        write_json(folder / "config.json", in_both_spellings(config, str(dtype).removeprefix("torch.")))


def write_json(path: Place, value: Mapping[str, Any]) -> None:
    path.write_bytes(json.dumps(value, indent=2).encode() + b"\n")
