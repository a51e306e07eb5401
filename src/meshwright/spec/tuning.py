"""What a run's settings change about a model: which rule updates each parameter, and where LoRA's adapters sit."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from meshwright.cluster.hardware import DeviceType
from meshwright.spec.block import BlockCost, BlockMemory, BlockSpec, LinearCost
from meshwright.spec.params import Box, Param, Rule

if TYPE_CHECKING:
    from meshwright.parallel.block import Block, Head, Rank
    from meshwright.spec.layout import Layout
    from meshwright.spec.workload import Workload


class Adapter(NamedTuple):
    """LoRA's factors for one linear layer, or for a stack of experts. They add `scale * B @ A` to its weight."""

    target: str
    """In peft's words: a module, or for experts a parameter."""
    weights: tuple[str, ...]
    """Several, where hand-tuned blocks keep a fused matrix apart. They share A, and each has its rows of B."""
    is_transposed: bool = False
    """Whether the weight is kept as [inputs, outputs]."""

    @property
    def a(self) -> str:
        return f"{self.target}.lora_A.weight"

    @property
    def bs(self) -> tuple[str, ...]:
        return tuple(f"{weight.removesuffix('.weight')}.lora_B.weight" for weight in self.weights)

    @property
    def is_of_experts(self) -> bool:
        return self.target in self.weights

    def under(self, prefix: str) -> "Adapter":
        return self._replace(target=prefix + self.target, weights=tuple(prefix + weight for weight in self.weights))


class BlockTuning(NamedTuple):
    """Names count from the block's prefix."""

    rules: tuple[tuple[str, Rule], ...] = ()
    """Those that differ from the model's own."""
    adapters: tuple[Adapter, ...] = ()


class Tuning(NamedTuple):
    blocks: tuple[BlockTuning, ...] = ()
    """One for each block, or none."""
    rank: int = 0
    alpha: float = 0.0
    whole_modules: tuple[str, ...] = ()
    """Those that are trained in full beside the adapters."""

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


@dataclass(frozen=True)
class TunedBlock:
    """A block with other rules and with adapters. The block's code is the same: its `Weight`s know of both."""

    block: BlockSpec
    tuning: BlockTuning
    rank: int

    @lru_cache(maxsize=1024)  # noqa: B019
    def params(self, tp: int, tp_index: int) -> list[Param]:
        own, rules = {param.name: param for param in self.block.params(tp, tp_index)}, dict(self.tuning.rules)
        factors = [list(_factors(each, own, self.rank, tp)) for each in self.tuning.adapters]
        # The As come first, so that those of matrices that are multiplied as one are neighbours too.
        params = [*own.values(), *(a for a, *_ in factors), *(b for _, *bs in factors for b in bs)]
        return [replace(param, rule=rules.get(param.name, param.rule)) for param in params]

    @lru_cache(maxsize=4096)  # noqa: B019
    def cost(self, seq_len: int, tp: int, tp_index: int) -> BlockCost:
        cost, params = self.block.cost(seq_len, tp, tp_index), {p.name: p for p in self.params(tp, tp_index)}
        seen: set[str] = set()

        def tuned(linear: LinearCost) -> LinearCost:
            adapters = [each for each in self.tuning.adapters if each.weights[0] in linear.weights]
            names = [*linear.weights, *(name for each in adapters for name in (each.a, *each.bs))]
            own = [params[name] for name in names if name in params]
            seen.update(names)
            # A token passes one expert's factors.
            macs = sum(len(p.box.columns) if p.is_expert else p.box.size for p in own if p.is_adapter)
            trained = _trained_share([param for param in own if not param.is_adapter])
            return linear._replace(trained=trained, rank=self.rank * len(adapters), adapter_macs=macs)

        cost = cost._replace(linears=tuple(map(tuned, cost.linears)))
        if experts := cost.experts:
            cost = cost._replace(experts=experts._replace(up=tuned(experts.up), down=tuned(experts.down)))
        others = [p for p in params.values() if not (p.name in seen or p.is_vector or p.is_expert)]
        adapter_macs = sum(param.box.size for param in others if param.is_adapter)
        return cost._replace(other_macs=cost.other_macs + adapter_macs, other_trained=_trained_share(others))

    def memory(self, workload: "Workload", layout: "Layout", tp_index: int, device_type: DeviceType) -> BlockMemory:
        return self.block.memory(workload, layout, tp_index, device_type)

    def tensor_traffic(self, workload: "Workload", layout: "Layout") -> dict[str, int]:
        """An adapter's factors are cut as its weight is, so they need no collective of their own."""
        return self.block.tensor_traffic(workload, layout)

    def build(self, rank: "Rank", index: int) -> "Block | Head":
        return self.block.build(rank, index)


def _trained_share(params: list[Param]) -> float:
    whole = sum(param.box.size for param in params)
    return sum(param.box.size for param in params if param.rule != "frozen") / whole if whole else 1.0


def _factors(adapter: Adapter, params: dict[str, Param], rank: int, tp: int) -> Iterator[Param]:
    """A and each B. The factor on the weight's split side is split with it, and the other has a partial gradient."""
    for number, (name, weight) in enumerate(zip(adapter.bs, map(params.__getitem__, adapter.weights), strict=True)):
        *experts, outputs, inputs = weight.shape
        if adapter.is_transposed:
            outputs, inputs = inputs, outputs
        a_shape, b_shape = (*experts, rank, inputs), (*experts, outputs, rank)
        if weight.is_expert:
            a, b = Param.of_experts(adapter.a, a_shape), Param.of_experts(name, b_shape)
        else:
            a, b = Param.replicated(adapter.a, a_shape, tp), Param.replicated(name, b_shape, tp)
            if len(weight.box.columns) < weight.shape[1]:
                a = Param(adapter.a, a_shape, Box(range(rank), weight.box.columns))
            elif not adapter.is_transposed:
                b = replace(weight, name=name, shape=b_shape, box=Box(weight.box.rows, range(rank)), rule="adamw")
        yield from (replace(factor, is_adapter=True) for factor in ((b,) if number else (a, b)))
