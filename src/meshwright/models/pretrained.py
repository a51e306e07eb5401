"""The weights of a Hugging Face folder: checked against the config, then read slice by slice."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import xxhash
from torch import Tensor

from meshwright.errors import InputError
from meshwright.models.routing_bias import BIAS_FILE, read_bias_file
from meshwright.models.weight_files import StoredTensor, close_pickles, list_tensors, tensors_in
from meshwright.models.wrapped.spec import Wrapped
from meshwright.notices import Note
from meshwright.retries import retried
from meshwright.spec.model import ModelSpec
from meshwright.spec.params import Arrangement, Box, Shapes, Stored, whole_box

if TYPE_CHECKING:
    from meshwright.models.wrapped.files import Converter

_BAND_ELEMENTS = 2**22
# torch.compile, FSDP and activation checkpointing may each wrap the model, or each of its layers.
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


class PretrainedWeights:
    def __init__(self, tensors: Mapping[str, StoredTensor], arrangement: Arrangement, model: ModelSpec) -> None:
        """`tensors` are by their names without any prefix."""
        self.tensors, self.arrangement, self._model = tensors, arrangement, model
        self._groups = {name: group for group in arrangement.trained for name in group.params}
        self._converted: dict[str, Tensor] = {}
        self.bias_file: dict[int, list[float]] = {}

    def __call__(self, name: str, box: Box) -> Tensor:
        group, shapes = self._groups[name], self._model.shapes
        if group.converted:
            if name not in self._converted:
                self._converted = self._convert(group)
            whole = whole_box(shapes[name])
            return self._converted[name].reshape(whole.shape)[box.within(whole)]
        if group.stacked:
            return self._read_stacked(group, box)
        first = sum(shapes[earlier][0] for earlier in group.params[: group.params.index(name)])
        return self.read(
            next(iter(group.tensors)), box._replace(rows=range(first + box.rows.start, first + box.rows.stop))
        )

    def _read_stacked(self, group: Stored, box: Box) -> Tensor:
        """Only the tensors of the experts in `box` are opened."""
        names, piece = list(group.tensors), whole_box(next(iter(group.tensors.values())))
        width, runs = whole_box(self._model.shapes[group.params[0]]).shape[1], []
        for row in box.rows:
            start, stop = row * width + box.columns.start, row * width + box.columns.stop
            for number in range(start // piece.size, -(-stop // piece.size)):
                span = max(0, start - number * piece.size), min(piece.size, stop - number * piece.size)
                runs += [self.tensors[names[number]].read(part).flatten().float() for part in piece.cover(*span)]
        return torch.cat(runs).view(box.shape)

    def read(self, tensor: str, box: Box) -> Tensor:
        """A row beyond a stored vocabulary is the mean of its rows, so a new token begins as an average one."""
        stored = self.tensors[tensor]
        old = whole_box(stored.shape).rows
        if box.rows.stop <= len(old):
            return stored.read(box)
        bands = whole_box(stored.shape).bands(_BAND_ELEMENTS)
        mean = torch.stack([stored.read(band).double().sum(0) for band in bands]).sum(0) / len(old)
        values = mean[box.columns.start : box.columns.stop].float().repeat(len(box.rows), 1)
        if kept := old[box.rows.start :]:
            values[: len(kept)] = stored.read(box._replace(rows=kept))
        return values

    def whole(self, tensor: str) -> Tensor:
        return self.tensors[tensor].whole()

    def is_bf16(self, params: Collection[str]) -> bool:
        """Whether bf16 holds every value that is read for them. The new rows of a vocabulary are means."""
        stored = (each for name in params for each in self._groups[name].tensors.items())
        pairs = ((self.tensors[name], shape) for name, shape in stored)
        return all(each.dtype in ("BF16", "torch.bfloat16") and each.shape == shape for each, shape in pairs)

    def fingerprint(self) -> str:
        """Of the first, the middle and the last row of each trained tensor. Any training changes some of them."""
        digest = xxhash.xxh3_64()
        for name in sorted(name for group in self.arrangement.trained for name in group.tensors):
            whole = whole_box(self.tensors[name].shape)
            for row in sorted({0, len(whole.rows) // 2, len(whole.rows) - 1}):
                digest.update(
                    self.read(name, whole._replace(rows=range(row, row + 1))).float().contiguous().numpy().data
                )
        close_pickles()
        return digest.hexdigest()

    def notes(self) -> Iterator[Note]:
        if renamed := next((name for name, tensor in self.tensors.items() if tensor.key != name), None):
            yield Note(f"The weights' names differ by a prefix: {self.tensors[renamed].key} is read as {renamed}.")
        if self.bias_file:
            yield Note(f"The routers start with the bias in {BIAS_FILE}, which transformers does not read.")
        shapes = {name: shape for group in self.arrangement.trained for name, shape in group.tensors.items()}
        if grown := [name for name in shapes if self.tensors[name].shape != shapes[name]]:
            yield Note(
                f"The vocabulary grows from {self.tensors[grown[0]].shape[0]:,} to {self._model.vocab:,} tokens. The "
                f"new rows of {' and '.join(grown)} start as the mean of the old ones.",
                True,
            )
            frozen = set(self._model.frozen)
            if fixed := [
                name for name, group in self._groups.items() if name in frozen and {*grown} & {*group.tensors}
            ]:
                remedy = "Name it in lora.also_train" if self._model.tuning.rank else "Leave it out of model.freeze"
                yield Note(
                    f"{fixed[0]} is frozen, so the model cannot learn to tell the new tokens apart. {remedy}.", True
                )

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
        close_pickles()
        return buffers

    def routing_biases(self) -> dict[int, Tensor]:
        """By block, those that there are."""
        own = self._model.experts.biases if self._model.experts else ()
        buffers = self.buffers() if own else {}
        stored = {block: buffers[name].flatten().float() for block, name in own if name in buffers}
        return stored | {block: torch.tensor(bias) for block, bias in self.bias_file.items()}

    def _convert(self, group: Stored) -> dict[str, Tensor]:
        return converter_of(self._model).from_files({name: self.whole(name) for name in group.tensors})


def converter_of(model: ModelSpec) -> "Converter":
    """Only a wrapped module's files can need one."""
    from meshwright.models.wrapped.files import converter_for

    assert isinstance(model, Wrapped)
    return converter_for(model.origin)


@retried
def open_pretrained(folder: Path, model: ModelSpec) -> PretrainedWeights:
    """The folder must hold exactly the tensors that the model has a place for."""
    try:
        return _open(folder, model)
    finally:
        close_pickles()


def _open(folder: Path, model: ModelSpec) -> PretrainedWeights:
    tensors, arrangement = _without_prefix(list_tensors(folder), model)
    trained, carried = (
        {name: shape for group in side for name, shape in group.tensors.items()} for side in arrangement
    )
    may_grow = _vocabulary_tensors(tensors, arrangement, model)
    for name, tensor in tensors.items():
        if name in trained and not tensor.is_float:
            raise InputError(
                f"{tensor.path}: {name} is stored as {tensor.dtype}. Quantized weights are not implemented: use the "
                "model's fp32, bf16 or fp16 files."
            )
        if tensor.shape != (expected := trained.get(name, carried.get(name, tensor.shape))) and name not in may_grow:
            raise InputError(
                f"{tensor.path}: {name} has shape {list(tensor.shape)}, and {model.described_by} says {list(expected)}."
            )
    # Early Llama files store the rotary frequencies, which follow from the config.
    tensors = {
        name: each for name, each in tensors.items() if name in carried or not name.endswith("rotary_emb.inv_freq")
    }
    extra = [name for name in tensors if name not in trained and name not in carried]
    if missing := [name for name in trained | carried if name not in tensors]:
        instead = f", and holds {_some(extra)}" if extra else ""
        raise InputError(f"{folder} lacks {_some(missing)}{instead}. Complete the files, or set model.init=random.")
    if extra:
        raise InputError(
            f"{folder} holds {_some(extra)}, for which {model.described_by} has no place. Correct one of the two."
        )
    weights = PretrainedWeights(tensors, arrangement, model)
    weights.bias_file = read_bias_file(folder, model)
    if broken := [block - 1 for block, bias in weights.routing_biases().items() if not bias.isfinite().all()]:
        raise InputError(f"{folder}: the routing bias of layer {broken[0]} is not finite. Restore the files.")
    for group in arrangement.trained:
        first, *others = group.tensors
        for other in () if group.converted or group.stacked else others:
            bands = whole_box(trained[first]).bands(_BAND_ELEMENTS)
            if not all(torch.equal(weights.read(other, band), weights.read(first, band)) for band in bands):
                remedy = (
                    "Set model.config.tie_word_embeddings=false"
                    if model.described_by == "config.json"
                    else "Untie them"
                )
                raise InputError(f"{folder}: {other} differs from {first}, and the two are tied. {remedy}.")
    return weights


def _without_prefix(stored: dict[str, StoredTensor], model: ModelSpec) -> tuple[dict[str, StoredTensor], Arrangement]:
    """Wrappers such as DDP put a name before all others. The shortest prefix goes that leaves no tensor missing."""
    unwrapped = {_WRAPPERS.sub("", name): tensor for name, tensor in stored.items()}
    stored = unwrapped if len(unwrapped) == len(stored) else stored
    shared, tried = os.path.commonprefix(list(stored)), []  # noqa: RUF071
    # A model that was saved without its head lacks a prefix instead.
    for added, length in (("", 0), *(("", dot.end()) for dot in re.finditer(r"\.", shared)), ("model.", 0)):
        tensors = {added + name[length:]: tensor for name, tensor in stored.items()}
        arrangement = model.arrange({name: tensor.shape for name, tensor in tensors.items()})
        missing = sum(name not in tensors for group in arrangement.trained for name in group.tensors)
        tried.append((missing, tensors, arrangement))
        if not missing:
            break
    return min(tried, key=lambda each: each[0])[1:]


def _vocabulary_tensors(tensors: Mapping[str, StoredTensor], arrangement: Arrangement, model: ModelSpec) -> list[str]:
    """Those with a row for each token, if they all have the same smaller number of rows and are otherwise right."""
    inner = {param.name for block in range(1, model.layers + 1) for param in model.params(block)}
    expected = {
        name: shape
        for group in arrangement.trained
        for name, shape in group.tensors.items()
        if not group.converted
        and name in tensors
        and shape[:1] == (model.vocab,)
        and shape != tensors[name].shape
        and not set(group.params) & inner
    }
    rows = {tensors[name].shape[:1] for name in expected}
    are_alike = len(rows) == 1 and all(tensors[name].shape[1:] == shape[1:] for name, shape in expected.items())
    return list(expected) if are_alike and (0,) < rows.pop() < (model.vocab,) else []


def open_carried(path: Path | None, trained: Shapes, model: ModelSpec) -> PretrainedWeights:
    """What a run keeps of its source once a checkpoint has the weights: their arrangement, and the carried tensors."""
    carried = {tensor.key: tensor for tensor in tensors_in(path)} if path else {}
    return PretrainedWeights(carried, model.arrange({**trained, **{n: t.shape for n, t in carried.items()}}), model)


def _some(names: Collection[str]) -> str:
    shown = ", ".join(list(names)[:3])
    return shown if len(names) <= 3 else f"{shown} and {len(names) - 3} more tensors"
