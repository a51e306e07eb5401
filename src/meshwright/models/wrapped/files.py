"""How a wrapped module's parameters lie in files. transformers may rename them, stack them or split them on loading."""

import copy
import functools
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from meshwright.models.wrapped.anatomy import Origin
from meshwright.models.wrapped.skeleton import build_skeleton
from meshwright.spec.params import Arrangement, Shapes, Stored

if TYPE_CHECKING:
    from meshwright.models.wrapped.spec import Wrapped

# Buffers that older releases of transformers saved, and that follow from the config.
_RETIRED = (r"rotary_emb\.inv_freq$", r"\.position_ids$", r"\.masked_bias$", r"(attn|attention)\.bias$")
_STACK = ("MergeModulelist", 0)


class Converter:
    """Between the tensors of a model's files and its parameters. For a user's module they are the same."""

    def __init__(self, origin: Origin) -> None:
        module: Any = build_skeleton(origin).module.to("meta")
        self._module = module
        self.state: dict[str, Tensor] = self._module.state_dict()
        self._is_plain = origin.factory is not None
        self._renamings: list[Any] = []
        self._converters: list[Any] = []
        if not self._is_plain:
            from transformers.conversion_mapping import get_model_conversion_mapping
            from transformers.core_model_loading import WeightConverter

            for transform in get_model_conversion_mapping(self._module):
                (self._converters if isinstance(transform, WeightConverter) else self._renamings).append(transform)

    def passes_over(self, tensor: str) -> bool:
        patterns = (*(getattr(self._module, "_keys_to_ignore_on_load_unexpected", None) or ()), *_RETIRED)
        return not self._is_plain and any(re.search(pattern, tensor) for pattern in patterns)

    def target(self, tensor: str) -> tuple[str, str | None]:
        """The first parameter that a stored tensor goes into, and the pattern by which it is converted, if it is."""
        if self._is_plain:
            return tensor, None
        from transformers.core_model_loading import rename_source_key

        context = self._module.base_model_prefix, self.state
        found = rename_source_key(tensor, self._renamings, self._converters, *context)
        return found if found[0] in self.state else rename_source_key(tensor, [], [], *context)

    def end_to_end(self, tensors: Shapes) -> list[str] | None:
        """The tensors of a converted group in the order of their parameter's elements, if it only stacks them."""
        patterns = {name: self.target(name)[1] for name in tensors}
        converter = next(each for each in self._converters if next(iter(patterns.values())) in each.source_patterns)
        steps = [(type(step).__name__, getattr(step, "dim", None)) for step in converter.operations]
        if steps not in ([_STACK], [_STACK, ("Concatenate", 1)]) or len(set(tensors.values())) > 1:
            return None
        parts = [[name for name in _in_order(tensors) if patterns[name] == each] for each in converter.source_patterns]
        return (
            [name for expert in zip(*parts, strict=True) for name in expert] if len(set(map(len, parts))) == 1 else None
        )

    def from_files(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """For the tensors of one converted group."""
        first, pattern = self.target(next(iter(tensors)))
        converter = copy.deepcopy(next(each for each in self._converters if pattern in each.source_patterns))
        for name in _in_order(tensors):
            converter.add_tensor(first, name, self.target(name)[1], tensors[name])
        results = converter.convert(first, model=self._module, config=self._module.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}

    def to_files(self, params: Mapping[str, Tensor], names: Shapes | None = None) -> dict[str, Tensor]:
        """Under transformers' usual names, or under `names`, which may differ from those by a prefix."""
        if self._is_plain:
            return dict(params)
        from transformers.core_model_loading import revert_weight_conversion

        tensors: dict[str, Tensor] = revert_weight_conversion(self._module, dict(params))
        return (
            tensors
            if names is None
            else {a: tensors[b] for a, b in zip(_in_order(names), _in_order(tensors), strict=True)}
        )


converter_for = functools.lru_cache(maxsize=1)(Converter)


def _in_order(names: Mapping[str, Any]) -> list[str]:
    return sorted(names, key=lambda name: [part.zfill(9) if part.isdigit() else part for part in name.split(".")])


def arrange(model: "Wrapped", tensors: Shapes | None) -> Arrangement:
    """A tensor that has no place in the model is in neither list. A parameter that the files lack has its own name."""
    converter, aliases = converter_for(model.origin), model.aliases
    if tensors is None:
        # transformers saves a tied parameter once, and a state_dict has it under each name.
        state = {name: x for name, x in converter.state.items() if model.origin.factory or name not in aliases}
        tensors = {name: tuple(x.shape) for name, x in converter.to_files(state).items()}
    members: dict[tuple[str, bool], dict[str, tuple[int, ...]]] = defaultdict(dict)
    carried = []
    for name, shape in tensors.items():
        target, pattern = converter.target(name)
        if target in converter.state:
            members[aliases.get(target, target), pattern is not None][name] = shape
        elif converter.passes_over(name):
            carried.append(Stored((), {name: shape}))
    groups: dict[str, Stored] = {}
    for (target, is_converted), stored in members.items():
        group = Stored((target,), dict.fromkeys(stored, tuple(converter.state[target].shape)))
        if is_converted:
            params = converter.from_files({name: torch.empty(shape, device="meta") for name, shape in stored.items()})
            back = converter.to_files({name: converter.state[name] for name in params})
            # The shapes are the model's, so that the files' own are checked against them.
            shapes = dict(zip(_in_order(stored), (tuple(back[name].shape) for name in _in_order(back)), strict=False))
            if len(stored) != len(back):
                shapes = {name: tuple(x.shape) for name, x in back.items()}
            group = Stored(tuple(params), shapes, converted=True)
            # A rank then reads its own experts alone.
            if target in model.shapes and len(params) == 1 and (order := converter.end_to_end(shapes)):
                group = Stored(group.params, {name: shapes[name] for name in order}, stacked=True)
        groups |= dict.fromkeys(group.params, group)
    trained = {
        groups[name].params if name in groups else (name,): groups.get(name, Stored((name,), {name: shape}))
        for name, shape in model.shapes.items()
    }
    carried += {group.params: group for group in groups.values() if group.params not in trained}.values()
    return Arrangement(list(trained.values()), carried)
