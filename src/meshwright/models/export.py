"""Writing a folder that transformers loads, one bounded band of one tensor at a time."""

import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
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
from meshwright.spec.params import Box, Shapes, Stored, whole_box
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


def export_order(contents: Contents) -> Iterator[tuple[str, Box]]:
    """The reads that `write_weights` makes. Ranks that serve them must follow the same order."""
    for group in contents.groups:
        for name in group.params * (1 if group.converted or group.stacked else len(group.tensors)):
            yield from ((name, band) for band in whole_box(contents.shapes[name]).bands(_BAND_ELEMENTS))


def write_weights(folder: Path, contents: Contents, read: Reader, dtype: torch.dtype) -> None:
    def values_of(group: Stored) -> Iterator[Tensor]:
        if group.converted:
            from meshwright.models.wrapped.files import converter_for

            params = {name: read_whole(read, name, contents.shapes[name]) for name in group.params}
            tensors = converter_for(contents.origin).to_files(params, group.tensors)
            parts: Iterator[Tensor] = (tensors[name] for name in group.tensors)
        else:
            parts = (read(*band) for band in export_order(contents._replace(groups=[group])))
        for part in parts:
            if not (values := part.to("cpu", dtype)).isfinite().all():
                raise RunError(f"{group.params[0]} is not finite, so no model is written. Lower optimizer.lr.")
            yield values

    kind = FLOAT_TYPES[dtype.itemsize], dtype.itemsize
    entries = [
        _Entry({name: TensorHeader(shape, *kind) for name, shape in group.tensors.items()}, values_of(group))
        for group in contents.groups
    ]
    biases = dict(contents.routing_bias or {})
    entries += _carried_entries(contents.carried / CARRIED_FILE, biases) if contents.carried else []
    if others := {name: bias for name, bias in biases.items() if all(name not in each.headers for each in entries)}:
        write_bias_file(folder, others)
    # The widest come first, so that every tensor is aligned. The order of the reads stays.
    _write_files(folder, sorted(entries, key=lambda entry: -next(iter(entry.headers.values())).item_bytes))
    for path in contents.carried.glob(PROCESSOR_FILES) if contents.carried else ():
        shutil.copyfile(path, folder / path.name)


class _Entry(NamedTuple):
    headers: dict[str, TensorHeader]
    values: Iterator[Tensor]


def _carried_entries(path: Path, biases: Biases) -> Iterator[_Entry]:
    with safe_open(path, framework="pt") as file:
        for name in file.keys():  # noqa: SIM118
            # It is mapped, and not yet read.
            tensor, kind = file.get_tensor(name), file.get_slice(name).get_dtype()
            if name in biases:
                # In bf16 most of a bias's values would fall together.
                tensor, kind = torch.tensor(biases[name], dtype=torch.float32).view(tensor.shape), "F32"
            header = TensorHeader(tuple(tensor.shape), kind, tensor.element_size())
            yield _Entry({name: header}, iter([tensor]))


def _write_files(folder: Path, entries: Sequence[_Entry]) -> None:
    groups: list[list[_Entry]] = []
    room, total = -1, 0
    for entry in entries:
        size = sum(header.size for header in entry.headers.values())
        if size > room:
            groups.append([])
            room = FILE_BYTES
        groups[-1].append(entry)
        room, total = room - size, total + size
    names = [f"model-{number:05d}-of-{len(groups):05d}.safetensors" for number in range(1, len(groups) + 1)]
    weight_map: dict[str, str] = {}
    for file_name, group in zip(names if len(groups) > 1 else [SINGLE_FILE], groups, strict=True):
        headers = {name: header for entry in group for name, header in entry.headers.items()}
        weight_map |= dict.fromkeys(headers, file_name)
        with (folder / file_name).open("wb") as file:
            file.write(safetensors_header(headers))
            for values in (values for entry in group for values in entry.values):
                file.write(values.contiguous().flatten().view(torch.uint8).numpy().data)
    if len(groups) > 1:
        write_json(folder / INDEX_FILE, {"metadata": {"total_size": total}, "weight_map": weight_map})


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
    folder: Path,
    config: Mapping[str, Any],
    generation_config: Mapping[str, Any] | None,
    tokenizer: Path | None,
    dtype: torch.dtype,
) -> None:
    """`config` is the source's own, so that nothing is lost in translation. It comes last: without it nothing loads."""
    if tokenizer:
        shutil.copytree(tokenizer, folder, dirs_exist_ok=True)
    if generation_config:
        write_json(folder / "generation_config.json", generation_config)
    if config:
        write_json(folder / "config.json", in_both_spellings(config, str(dtype).removeprefix("torch.")))


def write_json(path: Path, value: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
