"""From a run's settings to a model's `Tuning`. Every pattern must match something."""

import difflib
from collections.abc import Collection, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import TypeVar

from meshwright.config.settings import RunConfig
from meshwright.errors import InputError
from meshwright.models.hidden_matrices import hidden_matrices
from meshwright.notices import Note
from meshwright.spec.model import ModelSpec
from meshwright.spec.params import Rule
from meshwright.spec.tuning import Adapter, BlockTuning, Tuning

Model = TypeVar("Model", bound=ModelSpec)
_EVERY_LINEAR = "all-linear"
"""peft's word for what no `lora.targets` mean."""
_MOST_SHOWN = 12


def tuned(model: Model, config: RunConfig) -> Model:
    """The model with the run's frozen weights, adapters and update rules."""
    lora, optimizer = config.lora, config.optimizer
    if not (config.model.freeze or lora.rank or optimizer.name == "muon" or not optimizer.decay_embeddings):
        return model
    names = {name: (name,) for name in model.shapes} | model.module_params
    frozen = {param for name in _matched("model.freeze", config.model.freeze, names) for param in names[name]}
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


def notes_on_tuning(model: ModelSpec, is_pretrained: bool) -> Iterator[Note]:
    """What the start of a run says of it."""
    trained = f"{model.trained_count:,} parameters are trained"
    if adapters := model.adapters:
        whole = f", and trains {_leaves(model.tuning.whole_modules)} in full" * bool(model.tuning.whole_modules)
        stacks = sum(each.is_of_experts for each in adapters)
        what = f"{len(adapters) - stacks} linear layers" + f" and {stacks} stacks of experts" * bool(stacks)
        yield Note(
            f"LoRA of rank {model.tuning.rank} adapts {what} ({_leaves(each.target for each in adapters)}) with alpha "
            f"{model.tuning.alpha:g}{whole}. {trained}."
        )
        if not is_pretrained:
            yield Note("LoRA adapts random weights, which no file holds. Only the merged model will be of use.", True)
    elif model.frozen:
        yield Note(f"{len(model.frozen)} tensors are frozen ({_leaves(model.frozen)}), and {trained}.")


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
    names = [name for adapter in adapters for name in (adapter.target, *parts[adapter])]
    for pattern in patterns:
        others = (name for name in model.module_params if _matches(pattern, name))
        if not any(_matches(pattern, name) for name in names) and (other := next(others, None)):
            is_tied = model.module_params[other][0] in model.tied
            why = "merging it would change both ends of a tie" if is_tied else "it is not used as a plain linear layer"
            raise InputError(
                f"lora.targets has {pattern}, and {other} takes no adapter: {why}. "
                "To train it in full, use lora.also_train."
            )
    matched, chosen = set(_matched("lora.targets", patterns, names)), set()
    for adapter, own in parts.items():
        if adapter.target in matched or (own and matched.issuperset(own)):
            chosen.add(adapter)
        elif matched.intersection(own):
            raise InputError(
                f"lora.targets names a part of {adapter.target}, which is one matrix with one adapter. "
                f"Name all of {_leaves(own)}, or none."
            )
    return chosen


def _parts(adapter: Adapter) -> list[str]:
    if adapter.target.endswith(".gate_up_proj"):
        return [adapter.target.removesuffix("gate_up_proj") + part for part in ("gate_proj", "up_proj")]
    return [weight.removesuffix(".weight") for weight in adapter.weights] if len(adapter.weights) > 1 else []


def _whole_modules(model: ModelSpec, patterns: Sequence[str]) -> tuple[str, ...]:
    """peft keeps whole modules, and knows nothing of ties. So one end of a tie brings the other."""
    names = model.module_params
    params = {param for name in _matched("lora.also_train", patterns, names) for param in names[name]}
    modules = dict.fromkeys(name.rpartition(".")[0] for name, own in names.items() if params.intersection(own))
    if "" in modules or any(_lies_in(name, modules) for name in model.buffers):
        raise InputError(
            "lora.also_train names a parameter whose module an adapter's file cannot hold: it has buffers, or is the "
            "model itself. Leave it out, or train without LoRA and use model.freeze."
        )
    return tuple(module for module in modules if not _lies_in(module, modules))


def _lies_in(name: str, modules: Iterable[str]) -> bool:
    return any(name.startswith(f"{module}.") for module in modules)


def _matches(pattern: str, name: str) -> bool:
    """A glob of the whole name, or of any run of its dotted parts."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def _matched(setting: str, patterns: Sequence[str], names: Collection[str]) -> list[str]:
    for pattern in patterns:
        if not any(_matches(pattern, name) for name in names):
            words = {word for name in names for word in name.split(".")}
            near = difflib.get_close_matches(pattern.strip("*.").rpartition(".")[2], sorted(words), 1, 0.75)
            advice = f"Did you mean {near[0]}? " if near and near[0] not in pattern.strip("*").split(".") else ""
            raise InputError(
                f"{setting} has {pattern}, which matches nothing in this model. {advice}"
                f"Its names are like {next(iter(names), 'none')}, and have {_leaves(names)}."
            )
    return [name for name in names if any(_matches(pattern, name) for pattern in patterns)]


def _leaves(names: Iterable[str]) -> str:
    leaves = list(dict.fromkeys(name.removesuffix(".weight").rpartition(".")[2] for name in names))
    return ", ".join(leaves[:_MOST_SHOWN]) + " and more" * (len(leaves) > _MOST_SHOWN)
