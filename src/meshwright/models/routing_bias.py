"""The routing bias in files. A family that has none of its own gets a file beside its weights."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from pydantic import FiniteFloat, TypeAdapter, ValidationError

from meshwright.config.files import read_json_object
from meshwright.errors import InputError
from meshwright.spec.model import ModelSpec
from meshwright.spec.params import Arrangement
from meshwright.storage.files import Place

BIAS_FILE = "routing_bias.json"
Biases = Mapping[str, Sequence[float]]
"""A number for each expert, by the name that `bias_names` gives its layer."""


def bias_names(model: ModelSpec, arrangement: Arrangement) -> dict[int, str]:
    """By block, the tensor of the model's files that holds its bias, or else a name of ours."""
    assert model.experts is not None
    stored = {group.params[0]: next(iter(group.tensors)) for group in arrangement.carried if group.params}
    own = {block: stored[name] for block, name in model.experts.biases}
    return own or {block: _our_name(model, block) for block in model.experts.blocks}


def _our_name(model: ModelSpec, block: int) -> str:
    return f"{model.prefix(block)}routing_bias"


def write_bias_file(folder: Place, biases: Biases) -> None:
    (folder / BIAS_FILE).write_bytes(json.dumps({"version": 1, "biases": biases}).encode() + b"\n")


def read_bias_file(folder: Path, model: ModelSpec) -> dict[int, list[float]]:
    """By block. It is empty without such a file."""
    if not (model.experts and (path := folder / BIAS_FILE).exists()):
        return {}
    stored = read_json_object(path)
    blocks = {_our_name(model, block): block for block in model.experts.blocks if not model.experts.biases}
    wrong = InputError(
        f"{path} is not a file of version 1 with {model.experts.total} numbers for each of the model's "
        f"{len(blocks)} sparse layers. Restore it, or remove it to route without a bias."
    )
    try:
        biases = TypeAdapter(dict[str, list[FiniteFloat]]).validate_python(stored.get("biases"))
    except ValidationError:
        raise wrong from None
    if stored.get("version") != 1 or {n: len(b) for n, b in biases.items()} != dict.fromkeys(
        blocks, model.experts.total
    ):
        raise wrong
    return {blocks[name]: bias for name, bias in biases.items()}
