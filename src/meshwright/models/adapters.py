"""LoRA's adapters outside a step: their first values, their merge into the weights, and the folder that peft loads."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from meshwright.models.export import read_whole, write_json, write_tensors
from meshwright.models.random_init import NormalWeights
from meshwright.parallel.bucket import Reader
from meshwright.spec.model import ModelSpec
from meshwright.spec.params import Box, Shapes
from meshwright.spec.tuning import Adapter
from meshwright.storage.files import Place
from meshwright.storage.safetensors import TensorHeader

_PEFT_PREFIX = "base_model.model."


class Lora(NamedTuple):
    """All that an export needs to know of a run's adapters."""

    rank: int
    alpha: float
    adapters: Sequence[Adapter]
    factors: Shapes
    whole_modules: Sequence[str]
    whole_tensors: Mapping[str, tuple[str, ...]]
    """The state_dict of the modules that are trained in full: each name with its parameters."""

    @classmethod
    def of(cls, model: ModelSpec) -> "Lora | None":
        if not model.tuning.rank:
            return None
        _, rank, alpha, modules = model.tuning
        factors = {name: param.shape for name, param in model.whole_params.items() if param.is_adapter}
        inside = tuple(f"{module}." for module in modules)
        whole = {name: params for name, params in model.module_params.items() if name.startswith(inside)}
        return cls(rank, alpha, model.adapters, factors, modules, whole)


def with_new_adapters(model: ModelSpec, read: Reader, seed: int, b_gain: float = 0.0) -> Reader:
    """A has the variance that peft gives it. B is zero, so a run begins as the model itself, unless it has a gain."""
    if not (lora := Lora.of(model)):
        return read
    normal, bs = NormalWeights(lora.factors, 1.0, seed), {b for adapter in lora.adapters for b in adapter.bs}

    def read_any(name: str, box: Box) -> Tensor:
        if name not in lora.factors:
            return read(name, box)
        gain = (b_gain if name in bs else 1.0) / math.sqrt(3 * lora.factors[name][-1])
        return normal(name, box) * gain if gain else torch.zeros(box.shape)

    return read_any


def merged(lora: Lora | None, read: Reader) -> Reader:
    """The weights with their adapters added, in fp32."""
    if lora is None:
        return read
    adapted = {name: (each, b) for each in lora.adapters for name, b in zip(each.weights, each.bs, strict=True)}

    @lru_cache(maxsize=1)
    def factors_of(name: str) -> tuple[Tensor, Tensor]:
        """Their product is the weight's change."""
        adapter, b_name = adapted[name]
        a, b = (read_whole(read, factor, lora.factors[factor]) for factor in (adapter.a, b_name))
        b *= lora.alpha / lora.rank
        return (a.mT, b.mT) if adapter.is_transposed else (b, a)

    def read_merged(name: str, box: Box) -> Tensor:
        if name not in adapted:
            return read(name, box)
        (left, right), weight = factors_of(name), read(name, box)
        rows, columns = (slice(span.start, span.stop) for span in box)
        if left.ndim == 2:
            return weight + (left[rows] @ right[:, columns]).to(weight.device)
        # A row of the box is an expert, and its columns run through that expert's matrix.
        first, skipped = divmod(columns.start, width := right.shape[2])
        change = (left[rows, first : -(-columns.stop // width)] @ right[rows]).flatten(1)
        return weight + change[:, skipped : skipped + len(box.columns)].to(weight.device)

    return read_merged


def peft_tensors(lora: Lora, shapes: Shapes, read: Reader) -> dict[str, Tensor]:
    """On the host, under the names and in the shapes of peft's file."""

    def whole(*names: str) -> Tensor:
        parts = [read_whole(read, name, lora.factors.get(name) or shapes[name]) for name in names]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    tensors: dict[str, Tensor] = {}
    stacks = [each.target for each in lora.adapters if each.is_of_experts]
    for adapter in lora.adapters:
        module, a, b = adapter.target, whole(adapter.a), whole(*adapter.bs)
        if adapter.is_of_experts:
            # peft wraps a module once for each of its parameters, so an earlier one's wrapper lies deeper.
            module, later = module.rpartition(".")[0], stacks[stacks.index(adapter.target) + 1 :]
            module += ".base_layer" * sum(other.rpartition(".")[0] == module for other in later)
            a, b = a.flatten(0, 1), b.permute(1, 2, 0).flatten(1)
        tensors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
    tensors |= {name: whole(*params) for name, params in lora.whole_tensors.items()}
    return {_PEFT_PREFIX + name: tensor for name, tensor in tensors.items()}


def write_adapter(folder: Place, lora: Lora, tensors: Mapping[str, Tensor], model: Mapping[str, object]) -> None:
    """`model` is that section of the run's settings."""
    headers = {name: TensorHeader(tuple(each.shape)) for name, each in tensors.items()}
    write_tensors(folder / "adapter_model.safetensors", headers, tensors.values())
    modules = [each for each in lora.adapters if not each.is_of_experts]
    config = {
        "peft_type": "LORA",
        "task_type": None if model.get("factory") else "CAUSAL_LM",
        "base_model_name_or_path": model.get("source"),
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if lora.alpha.is_integer() else lora.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
        "fan_in_fan_out": any(each.is_transposed for each in modules),
        "target_modules": [each.target for each in modules],
        "modules_to_save": list(lora.whole_modules) or None,
    }
    stacks = [each.target for each in lora.adapters if each.is_of_experts]
    write_json(folder / "adapter_config.json", config | ({"target_parameters": stacks} if stacks else {}))
