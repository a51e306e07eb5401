"""The matrices that Muon updates: those of the layers' linear maps, routers, experts and adapters."""

import math
import re
from collections.abc import Iterable, Iterator

from meshwright.models.wrapped.deepseek import DeepseekSketch
from meshwright.models.wrapped.spec import Wrapped
from meshwright.spec.model import ModelSpec
from meshwright.spec.muon import Fusion

_SOUNDS_FUSED = re.compile(r"qkv|query_key|c_attn|gate_up|up_gate|in_proj\.|w12|w13", re.IGNORECASE)


def hidden_matrices(model: ModelSpec) -> dict[str, Fusion]:
    """By their full names, each with how it is fused. Frozen ones may be among them."""
    found: dict[str, Fusion] = {}
    for block in range(1, model.layers + 1):
        prefix, weights = model.prefix(block), _weights(model, block)
        found |= {prefix + name: own for name, own in weights.items()}
        for adapter in model.tuning_of(block).adapters:
            found[prefix + adapter.a] = Fusion()
            for b, weight in zip(adapter.bs, adapter.weights, strict=True):
                found[prefix + b] = Fusion(weights.get(weight, Fusion()).parts)
    # To orthogonalize a single row would only normalize it.
    return {name: own for name, own in found.items() if min(model.whole_params[name].shape[-2:]) > 1}


def _weights(model: ModelSpec, block: int) -> dict[str, Fusion]:
    if isinstance(model, Wrapped) and not isinstance(model, DeepseekSketch):
        from meshwright.models.wrapped.fusions import find_fusions

        return model.found(find_fusions, model.anatomy.layers.index(model.anatomy.layers[block - 1]))
    # Hand-tuned blocks fuse only each expert's gate and up, one above the other.
    weights = {}
    for param in model.plain_blocks[block].params(1, 0):
        if param.is_expert and param.name.endswith("gate_up_proj"):
            weights[param.name] = Fusion((range(half := param.shape[1] // 2), range(half, 2 * half)))
        elif not param.is_vector:
            weights[param.name] = Fusion()
    return weights


def notes_on_muon(model: ModelSpec) -> Iterator[tuple[bool, str]]:
    """What each rule updates, and whether each remark is a warning."""
    trained = [param for param in model.whole_params.values() if param.rule != "frozen"]
    fusions, by_muon = hidden_matrices(model), {param.name for param in trained if param.rule == "muon"}
    count = sum(math.prod(param.shape) for param in trained if param.name in by_muon)
    message = f"Muon updates {count:,} parameters, and AdamW the other {model.trained_count - count:,}."
    in_order = [(name, own.parts) for name, own in fusions.items() if name in by_muon]
    if fused := _listed(model, (f"{name} into {len(parts)}" for name, parts in in_order if parts)):
        message += f" Muon takes these fused weights apart: {fused}."
    of_layers = (param for block in range(1, model.layers + 1) for param in model.params(block))
    if odd := _listed(model, (p.name for p in of_layers if p.rule in ("adamw", "adam") and not p.is_vector)):
        message += f" It leaves these tensors of the layers to AdamW: {odd}."
    yield False, message
    unclear = (name for name, parts in in_order if not parts and _SOUNDS_FUSED.search(name) and "lora_A" not in name)
    if names := _listed(model, unclear):
        yield True, f"By its name, {names} is fused, but its layer does not show how. Muon takes it as one matrix."


def _listed(model: ModelSpec, names: Iterable[str]) -> str:
    """Each once for all layers."""
    prefixes = re.compile("|".join(re.escape(model.prefix(block)) for block in range(1, model.layers + 1)))
    return ", ".join(dict.fromkeys(prefixes.sub("", name, 1) for name in names))
