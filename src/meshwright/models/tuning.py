"""From a run's settings to a model's `Tuning`. Every pattern must match something."""

from collections.abc import Collection, Iterable, Sequence
from typing import TypeVar

from meshwright.config.settings import RunConfig
from meshwright.errors import InputError
from meshwright.models.hidden_matrices import hidden_matrices
from meshwright.models.patterns import leaves, matched, matches
from meshwright.spec.model import ModelSpec
from meshwright.spec.params import Rule
from meshwright.spec.tuning import Adapter, BlockTuning, Tuning

Model = TypeVar("Model", bound=ModelSpec)
_EVERY_LINEAR = "all-linear"
"""peft's word for what no `lora.targets` mean."""


def tuned(model: Model, config: RunConfig) -> Model:
    """The model with the run's frozen weights, adapters and update rules."""
    lora, optimizer = config.lora, config.optimizer
    if not (config.model.freeze or lora.rank or optimizer.name == "muon" or not optimizer.decay_embeddings):
        return model
    names = {name: (name,) for name in model.shapes} | model.module_params
    frozen = {param for name in matched("model.freeze", config.model.freeze, names) for param in names[name]}
    if lora.rank:
        model, frozen = _with_adapters(model, config, frozen)
    rules: dict[str, Rule] = {}
    if not optimizer.decay_embeddings:
        rules |= {param.name: "adam" for param in model.params(0) if not param.is_vector}
    if optimizer.name == "muon":
        rules |= dict.fromkeys(hidden_matrices(model), "muon")
    rules |= dict.fromkeys([*frozen, *model.frozen], "frozen")
    if all(rules.get(name) == "frozen" for name in model.whole_params):
        raise InputError(f"model.freeze={','.join(config.model.freeze)} leaves nothing to train.")
    if optimizer.name == "muon" and "muon" not in rules.values():
        raise InputError("optimizer.name=muon updates the matrices of the layers, and none is trained. Use adamw.")
    blocks = []
    for block, own in enumerate(model.tuning.blocks or [BlockTuning()] * len(model.blocks)):
        prefix, changed = model.prefix(block), (p.name for p in model.params(block) if p.name in rules)
        blocks.append(own._replace(rules=tuple((name.removeprefix(prefix), rules[name]) for name in changed)))
    return model.with_tuning(model.tuning._replace(blocks=tuple(blocks)))


def _with_adapters(model: Model, config: RunConfig, excluded: set[str]) -> tuple[Model, set[str]]:
    """And all that is then frozen. What `model.freeze` has `excluded` gets no adapter."""
    lora = config.lora
    assert lora.rank is not None
    whole_modules = _whole_modules(model, lora.also_train)
    whole = {param for name, params in model.module_params.items() if _lies_in(name, whole_modules) for param in params}
    if both := sorted(whole & excluded):
        raise InputError(f"lora.also_train and model.freeze both name {both[0]}. Leave it out of one.")
    local = [model.adaptable(block) for block in range(model.layers + 2)]
    named = {each.under(model.prefix(block)): block for block, adapters in enumerate(local) for each in adapters}
    of_layers = [adapter for adapter, block in named.items() if block <= model.layers]
    chosen = set(of_layers) if _EVERY_LINEAR in lora.targets or not lora.targets else set()
    chosen |= _targeted([each for each in lora.targets if each != _EVERY_LINEAR], named, model)
    if not (chosen := {each for each in chosen if not (excluded | whole).intersection(each.weights)}):
        why = "model.freeze and lora.also_train take all of its targets" if named else "its layers have no linear one"
        raise InputError(f"LoRA has nothing to adapt in {config.model.name}: {why}.")
    blocks = tuple(
        BlockTuning(adapters=tuple(each for each in adapters if each.under(model.prefix(block)) in chosen))
        for block, adapters in enumerate(local)
    )
    tuning = Tuning(blocks, lora.rank, lora.alpha or 2.0 * lora.rank, whole_modules)
    return model.with_tuning(tuning), set(model.shapes) - whole


def _targeted(patterns: Sequence[str], adapters: Collection[Adapter], model: ModelSpec) -> set[Adapter]:
    """A fused matrix also answers to the names of its parts, if all of them are given."""
    parts = {adapter: _parts(adapter) for adapter in adapters}
    patterns = [pattern.removesuffix(".weight") for pattern in patterns]
    names = [name for adapter in adapters for name in (adapter.target, *parts[adapter])]
    for pattern in patterns:
        others = (name for name in model.module_params if matches(pattern, name))
        if not any(matches(pattern, name) for name in names) and (other := next(others, None)):
            is_tied = model.module_params[other][0] in model.tied
            why = "merging it would change both ends of a tie" if is_tied else "it is not used as a plain linear layer"
            raise InputError(
                f"lora.targets has {pattern}, and {other} takes no adapter: {why}. "
                "To train it in full, use lora.also_train."
            )
    named, chosen = set(matched("lora.targets", patterns, names)), set()
    for adapter, own in parts.items():
        if adapter.target in named or (own and named.issuperset(own)):
            chosen.add(adapter)
        elif named.intersection(own):
            raise InputError(
                f"lora.targets names a part of {adapter.target}, which is one matrix with one adapter. "
                f"Name all of {leaves(own)}, or none."
            )
    return chosen


def _parts(adapter: Adapter) -> list[str]:
    if adapter.target.endswith(".gate_up_proj"):
        return [adapter.target.removesuffix("gate_up_proj") + part for part in ("gate_proj", "up_proj")]
    return [weight.removesuffix(".weight") for weight in adapter.weights] if len(adapter.weights) > 1 else []


def _whole_modules(model: ModelSpec, patterns: Sequence[str]) -> tuple[str, ...]:
    """peft keeps whole modules, and knows nothing of ties. So one end of a tie brings the other."""
    names = model.module_params
    params = {param for name in matched("lora.also_train", patterns, names) for param in names[name]}
    modules = dict.fromkeys(name.rpartition(".")[0] for name, own in names.items() if params.intersection(own))
    if "" in modules or any(_lies_in(name, modules) for name in model.buffers):
        raise InputError(
            "lora.also_train names a parameter whose module an adapter's file cannot hold: it has buffers, or is the "
            "model itself. Leave it out, or train without LoRA and use model.freeze."
        )
    if others := [name for name, own in names.items() if _lies_in(name, modules) and not params.intersection(own)]:
        raise InputError(
            f"lora.also_train takes whole modules, as peft does, and names a part of one without {others[0]}. "
            "Name the module."
        )
    return tuple(module for module in modules if not _lies_in(module, modules))


def _lies_in(name: str, modules: Iterable[str]) -> bool:
    return any(name.startswith(f"{module}.") for module in modules)
