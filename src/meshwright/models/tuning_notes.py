"""What the start of a run says of its adapters and frozen weights."""

from collections.abc import Iterable, Iterator
from itertools import groupby

from meshwright.models.patterns import leaves
from meshwright.models.source import ModelSource
from meshwright.notices import Note
from meshwright.spec.model import ModelSpec
from meshwright.spec.params import Param


def notes_on_tuning(source: ModelSource, is_pretrained: bool) -> Iterator[Note]:
    model, trained = source.spec, f"{source.spec.trained_count:,} parameters are trained"
    if adapters := model.adapters:
        whole = f", and trains {leaves(model.tuning.whole_modules)} in full" * bool(model.tuning.whole_modules)
        stacks, targets = sum(each.is_of_experts for each in adapters), [each.target for each in adapters]
        what = f"{len(adapters) - stacks} linear layers" + f" and {stacks} stacks of experts" * bool(stacks)
        yield Note(
            f"LoRA of rank {model.tuning.rank} adapts {what} ({leaves(targets)}){_where(model, targets)} with alpha "
            f"{model.tuning.alpha:g}{whole}. {trained}."
        )
        yield from (Note(doubt, True) for doubt in _doubts(source, is_pretrained))
    elif frozen := model.frozen:
        yield Note(f"{len(frozen)} tensors are frozen ({leaves(frozen)}){_where(model, frozen)}, and {trained}.")


def _doubts(source: ModelSource, is_pretrained: bool) -> Iterator[str]:
    model = source.spec
    if not is_pretrained:
        yield "LoRA adapts random weights, which no file holds. Only the merged model will be of use."
    elif "vision_config" in source.config:
        yield (
            "The adapter's names are those of the model with its vision tower. For peft, load the base model with "
            "AutoModelForImageTextToText, and not with AutoModelForCausalLM."
        )
    for block in range(1, model.layers + 1):
        plain = {model.prefix(block) + name for each in model.adaptable(block) for name in each.weights}
        frozen = (p for p in model.params(block) if p.rule == "frozen" and not (p.is_vector or p.is_expert))
        if left := [p.name for p in frozen if p.name not in plain and _may_be_experts(p)]:
            yield (
                f"{left[0]} and its like get no adapter and stay frozen: they are neither linear layers nor experts "
                "that the engine dispatches. lora.also_train would train them in full."
            )
            return


def _may_be_experts(param: Param) -> bool:
    return "expert" in param.name or (len(param.shape) == 3 and "conv" not in param.name and min(param.shape) > 1)


def _where(model: ModelSpec, names: Iterable[str]) -> str:
    """The layers that hold any of them, unless all do or none."""
    text = "\n" + "\n".join(names)
    numbers = [number for number in range(model.layers) if f"\n{model.prefix(number + 1)}" in text]
    if len(numbers) in (0, model.layers):
        return ""
    runs = ([number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return f" in layer(s) {', '.join(f'{run[0]}' + f' to {run[-1]}' * (len(run) > 1) for run in runs)}"
