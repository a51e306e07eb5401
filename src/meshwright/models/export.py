"""Writing a folder that transformers loads, one bounded band of one tensor at a time."""

import json
import math
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from meshwright.errors import RunError
from meshwright.models.llama.spec import parameter_shapes
from meshwright.models.pretrained import INDEX_FILE, SINGLE_FILE
from meshwright.parallel.bucket import Reader
from meshwright.spec.model import ModelSpec
from meshwright.spec.params import Box, whole_box
from meshwright.storage import safetensors_header

Shapes = Mapping[str, tuple[int, ...]]
FILE_BYTES = 5 * 10**9
_BAND_ELEMENTS = 2**22


def export_order(shapes: Shapes) -> Iterator[tuple[str, Box]]:
    """The reads that `write_weights` makes. Ranks that serve them must follow the same order."""
    return ((name, band) for name, shape in shapes.items() for band in whole_box(shape).bands(_BAND_ELEMENTS))


def write_weights(folder: Path, model: ModelSpec, read: Reader, dtype: torch.dtype) -> None:
    groups = _group_into_files(parameter_shapes(model), dtype.itemsize)
    names = [f"model-{number:05d}-of-{len(groups):05d}.safetensors" for number in range(1, len(groups) + 1)]
    files = dict(zip(names if len(groups) > 1 else [SINGLE_FILE], groups, strict=True))
    for file_name, shapes in files.items():
        with (folder / file_name).open("wb") as file:
            file.write(safetensors_header(shapes, dtype.itemsize))
            for name, band in export_order(shapes):
                values = read(name, band).to("cpu", dtype).contiguous().flatten()
                if not values.isfinite().all():
                    raise RunError(f"{name} is not finite, so no model is written. Lower optimizer.lr.")
                file.write(values.view(torch.uint8).numpy().data)
    if len(files) > 1:
        total = sum(math.prod(shape) for shapes in groups for shape in shapes.values()) * dtype.itemsize
        weight_map = {name: file_name for file_name, shapes in files.items() for name in shapes}
        _write_json(folder / INDEX_FILE, {"metadata": {"total_size": total}, "weight_map": weight_map})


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
        _write_json(folder / "generation_config.json", generation_config)
    spellings = [key for key in ("dtype", "torch_dtype") if key in config] or ["torch_dtype"]
    _write_json(folder / "config.json", {**config, **dict.fromkeys(spellings, str(dtype).removeprefix("torch."))})


def _group_into_files(shapes: Shapes, item_bytes: int) -> list[Shapes]:
    groups: list[dict[str, tuple[int, ...]]] = []
    room = -1
    for name, shape in shapes.items():
        size = math.prod(shape) * item_bytes
        if size > room:
            groups.append({})
            room = FILE_BYTES
        groups[-1][name] = shape
        room -= size
    return list(groups)


def _write_json(path: Path, value: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
