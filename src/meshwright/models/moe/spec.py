"""A sparse decoder as a list of blocks: the parameters and cost of a layer with experts, and how files keep them."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

from meshwright.cluster.hardware import DeviceType
from meshwright.models.llama.spec import MLP_NORM, BranchSpec, LayerSpec, Llama
from meshwright.models.moe.memory import SparseTensors, gathered_stream_bytes
from meshwright.models.vocabulary import stream_traffic
from meshwright.spec.block import BlockCost, BlockMemory, ExpertsCost, LinearCost
from meshwright.spec.experts import Experts
from meshwright.spec.layout import Layout
from meshwright.spec.params import Arrangement, Param, Shapes, Stored
from meshwright.spec.tuning import Adapter
from meshwright.spec.workload import Workload

if TYPE_CHECKING:
    from meshwright.parallel.block import Block, Rank

SHARED_GATE = "mlp.shared_expert_gate.weight"


@dataclass(frozen=True, kw_only=True)
class Sparse(Llama):
    """Its parameters have the names and shapes that they have in transformers, with a layer's experts stacked."""

    expert_count: int
    top_k: int
    expert_width: int
    renormalizes: bool = True
    """Whether a token's routing weights add up to one."""
    shared_width: int = 0
    dense_layers: frozenset[int] = frozenset()
    loss_weight: float = 0.0

    router = "mlp.gate.weight"
    gate_up = "mlp.experts.gate_up_proj"
    down = "mlp.experts.down_proj"

    __hash__ = Llama.__hash__

    @cached_property
    def experts(self) -> Experts | None:
        blocks = tuple(number + 1 for number in range(self.layers) if number not in self.dense_layers)
        return Experts(self.expert_count, self.top_k, blocks, self.loss_weight) if blocks else None

    def layer(self, number: int) -> LayerSpec:
        dense = super().layer(number)
        return dense if number in self.dense_layers else SparseLayerSpec(self, dense.window)

    def spellings(self) -> dict[str, tuple[str, ...]]:
        """By a layer's parameter, its tensors in the family's files. With `{}`, each expert has them in turn."""
        return {
            self.gate_up: ("mlp.experts.{}.gate_proj.weight", "mlp.experts.{}.up_proj.weight"),
            self.down: ("mlp.experts.{}.down_proj.weight",),
        }

    def arrange(self, tensors: Shapes | None = None) -> Arrangement:
        """Files that hold a state_dict as it is are read too."""
        spelled = {}
        for prefix in map(self.prefix, self.experts.blocks if self.experts else ()):
            for name, parts in self.spellings().items():
                if prefix + name not in (tensors or ()):
                    spelled[prefix + name] = self._stored(prefix + name, [prefix + part for part in parts])
        return Arrangement([spelled.get(plain.params[0], plain) for plain in super().arrange(tensors).trained])

    def _stored(self, name: str, parts: list[str]) -> Stored:
        if "{}" not in parts[0]:
            return Stored((name,), {parts[0]: self.shapes[name]})
        count, rows, columns = self.shapes[name]
        names = (part.format(expert) for expert in range(count) for part in parts)
        return Stored((name,), dict.fromkeys(names, (rows // len(parts), columns)), stacked=True)


@dataclass(frozen=True)
class SparseLayerSpec(LayerSpec):
    model: Sparse

    def branches(self, tp: int, tp_index: int) -> tuple[BranchSpec, ...]:
        """Attention and any shared expert, which the tensor group splits."""
        attention, width = self.attention(tp, tp_index), self.model.shared_width
        return (attention, self.mlp("mlp.shared_expert", width, tp, tp_index)) if width else (attention,)

    def params(self, tp: int, tp_index: int) -> list[Param]:
        model, hidden = self.model, self.model.hidden
        name, shape = (SHARED_GATE, (1, hidden)) if model.shared_width else (MLP_NORM, (hidden,))
        return [
            *super().params(tp, tp_index),
            Param.replicated(name, shape, tp),
            Param.replicated(model.router, (model.expert_count, hidden), tp),
            Param.of_experts(model.gate_up, (model.expert_count, len(model.mlp_inputs) * model.expert_width, hidden)),
            Param.of_experts(model.down, (model.expert_count, hidden, model.expert_width)),
        ]

    def adaptable(self) -> tuple[Adapter, ...]:
        """The router is no linear layer to peft."""
        weights = (*[SHARED_GATE] * bool(self.model.shared_width), self.model.gate_up, self.model.down)
        return (*super().adaptable(), *(Adapter(name.removesuffix(".weight"), (name,)) for name in weights))

    @lru_cache(maxsize=4096)  # noqa: B019
    def cost(self, seq_len: int, tp: int, tp_index: int) -> BlockCost:
        model, hidden, width = self.model, self.model.hidden, self.model.expert_width
        up = LinearCost(hidden, len(model.mlp_inputs) * width, weights=(model.gate_up,))
        down = LinearCost(width, hidden, weights=(model.down,))
        experts = ExpertsCost(model.expert_count, model.top_k, up, down, model.expert_count * hidden, tp)
        return super().cost(seq_len, tp, tp_index)._replace(experts=experts)

    def memory(self, workload: Workload, layout: Layout, tp_index: int, device_type: DeviceType) -> BlockMemory:
        cost = self.cost(workload.seq_len, layout.tp, tp_index)
        return SparseTensors(workload, layout, device_type, cost, self.model.qk_norm).memory()

    def tensor_traffic(self, workload: Workload, layout: Layout) -> dict[str, int]:
        """Without sequence parallelism, the routed experts' result and their input's gradient are gathered too."""
        redone, deferred = layout.recompute == "full", layout.schedule == "zero-bubble"
        branches = 2 if self.model.shared_width else 1
        traffic = stream_traffic(workload, layout, branches * (2 + redone), branches * (3 + redone + deferred))
        if layout.sequence_parallel:
            return traffic
        return traffic | {"all_gather": 2 * gathered_stream_bytes(workload, layout)}

    def build(self, rank: "Rank", index: int) -> "Block":
        from meshwright.models.moe.layer import SparseLayer

        return SparseLayer(self, rank, index)
