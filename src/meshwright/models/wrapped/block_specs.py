"""The parameters and the cost of a wrapped module's blocks."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING

from meshwright.cluster.hardware import DeviceType
from meshwright.models.moe.memory import ExpertTensors, gathered_stream_bytes
from meshwright.models.vocabulary import (
    FP32,
    StreamTensors,
    embedding_cost,
    embedding_memory,
    head_cost,
    head_memory,
    loss_traffic,
    vocabulary_slice,
)
from meshwright.models.wrapped.anatomy import LayerKind, Member, Split, Trace
from meshwright.spec.block import BlockCost, BlockMemory, LinearCost, Pointwise
from meshwright.spec.layout import Layout
from meshwright.spec.params import Param, even_share, whole_box
from meshwright.spec.workload import Workload, micro_batch_tokens

if TYPE_CHECKING:
    from meshwright.models.wrapped.spec import Wrapped
    from meshwright.parallel.block import Block, Head, Rank

# Of what an uncompiled forward pass moves, the share that is left after fusion, and that of the backward pass.
_FUSED_SHARE, _BACKWARD_FACTOR = 0.4, 1.5


def split_dim(kind: LayerKind, member: Member) -> int | None:
    """The dim along which the tensor group splits a parameter."""
    splits, (module, _, role) = dict(kind.splits), member.name.rpartition(".")
    if module in splits:
        return 0 if splits[module].startswith("colwise") else 1 if role == "weight" else None
    return 0 if member.name in splits else None


def _whole(member: Member, tp: int) -> Param:
    return replace(Param.replicated(member.name, member.shape, tp), rule=member.rule)


def _share(pair: tuple[float, float], tp: int) -> float:
    return pair[0] + pair[1] / tp


@dataclass(frozen=True)
class LayerSpec:
    model: "Wrapped"
    first: int
    """The first layer of this kind."""

    @property
    def kind(self) -> LayerKind:
        return self.model.anatomy.layers[self.first]

    def trace(self, seq_len: int, item_bytes: int = FP32) -> Trace:
        return self.model.trace(self.first, seq_len, item_bytes)

    @lru_cache(maxsize=1024)  # noqa: B019
    def params(self, tp: int, tp_index: int) -> list[Param]:
        params = []
        for member in self.kind.members:
            if self.kind.sparse and member.name in self.kind.sparse.params:
                params.append(replace(Param.of_experts(member.name, member.shape), rule=member.rule))
            elif (dim := split_dim(self.kind, member)) is None:
                params.append(_whole(member, tp))
            else:
                box = whole_box(member.shape)
                box = box._replace(**{box._fields[dim]: even_share(member.shape[dim], tp, tp_index)})
                params.append(Param(member.name, member.shape, box, rule=member.rule))
        return params

    @lru_cache(maxsize=4096)  # noqa: B019
    def cost(self, seq_len: int, tp: int, tp_index: int) -> BlockCost:
        trace, splits, linears = self.trace(seq_len), dict(self.kind.splits), []
        for name, inputs, outputs in trace.linears:
            linear = LinearCost(inputs, outputs, weights=(f"{name}.weight",))
            if splits.get(name, "").startswith("colwise"):
                linear = linear._replace(outputs=outputs // tp, split="column")
            elif name in splits:
                linear = linear._replace(inputs=inputs // tp, split="row")
            linears.append(linear)
        attention = tuple(
            each._replace(heads=each.heads // tp, kv_heads=max(1, each.kv_heads // tp)) if is_split else each
            for each, is_split in trace.attention
        )
        fusion = _FUSED_SHARE if trace.is_static else 1
        forward = Pointwise(0, fusion * _share(trace.moved, tp), fusion * trace.kernels)
        backward = Pointwise(*(_BACKWARD_FACTOR * figure for figure in forward))
        other_macs, experts = (
            round(_share(trace.other_macs, tp)),
            self.kind.sparse and self.kind.sparse.cost._replace(tp=tp),
        )
        return BlockCost(tuple(linears), attention, forward, backward, forward, other_macs, True, experts)

    def memory(self, workload: Workload, layout: Layout, tp_index: int, device_type: DeviceType) -> BlockMemory:
        sizes, cost = StreamTensors(workload, layout, device_type), self.cost(workload.seq_len, layout.tp, tp_index)
        trace, per_token = self.trace(workload.seq_len, sizes.item), sizes.tokens * sizes.item
        gathered = sum(2 * each.kv_heads * each.head_dim for each in cost.attention if not each.rides_the_ring)
        saved = round(sizes.tokens * _share(trace.saved_bytes, layout.tp)) + (layout.cp - 1) * gathered * per_token
        taped = sum(each.outputs for each in cost.linears)
        taped += sum(each.heads * each.head_dim for each in cost.attention if each.rides_the_ring)
        kept = {"none": saved, "selective": sizes.stream + taped * per_token, "full": sizes.stream}[layout.recompute]
        own = {f"{name}.weight" for name in self.kind.linears}
        params = self.params(layout.tp, tp_index)
        by_autograd = sizes.item * sum(p.box.size for p in params if p.name not in own and not p.is_expert)
        largest = sizes.tokens * max(trace.largest_bytes[0], trace.largest_bytes[1] / layout.tp)
        work = max(0, saved - kept) + round(2 * largest) + 2 * sizes.stream + by_autograd
        operands = per_token * sum(each.inputs + each.outputs for each in cost.linears)
        memory = BlockMemory(kept, work, deferred=operands + by_autograd)
        return ExpertTensors(sizes, cost.experts).added_to(memory) if cost.experts else memory

    def tensor_traffic(self, workload: Workload, layout: Layout) -> dict[str, int]:
        widths: dict[Split, int] = dict.fromkeys(
            ("colwise", "colwise_gather_output", "rowwise", "rowwise_split_input"), 0
        )
        for name, _, outputs in self.trace(workload.seq_len).linears:
            widths[dict(self.kind.splits).get(name, "colwise")] += outputs
        size, forwards = micro_batch_tokens(workload, layout) * workload.item_bytes, 1 + (layout.recompute != "none")
        summed, gathered = widths["rowwise"] + widths["rowwise_split_input"], widths["colwise_gather_output"]
        routed = gathered_stream_bytes(workload, layout, self.kind.sparse.cost.up.inputs) if self.kind.sparse else 0
        return {
            "all_reduce": (forwards + 1) * summed * size,
            "all_gather": forwards * (gathered * size + routed),
            "reduce_scatter": gathered * size + routed,
        }

    def build(self, rank: "Rank", index: int) -> "Block":
        from meshwright.models.wrapped.blocks import Layer

        return Layer(self, rank, index)


@dataclass(frozen=True)
class _EndSpec:
    model: "Wrapped"

    def _params(self, members: tuple[Member, ...], tp: int, tp_index: int) -> list[Param]:
        split = self.model.anatomy.vocabulary_params
        return [
            replace(vocabulary_slice(m.name, m.shape, tp, tp_index), rule=m.rule) if m.name in split else _whole(m, tp)
            for m in members
        ]

    def _by_autograd(self, members: tuple[Member, ...]) -> int:
        """The elements whose gradients autograd makes, before they are added to the bucket."""
        return sum(math.prod(m.shape) for m in members if m.name not in self.model.anatomy.vocabulary_params)


class EmbeddingSpec(_EndSpec):
    def params(self, tp: int, tp_index: int) -> list[Param]:
        return self._params(self.model.anatomy.embedding, tp, tp_index)

    def cost(self, seq_len: int, tp: int, tp_index: int) -> BlockCost:
        return embedding_cost(self.model.hidden)._replace(autograd=True)

    def memory(self, workload: Workload, layout: Layout, tp_index: int, device_type: DeviceType) -> BlockMemory:
        lookup = embedding_memory(StreamTensors(workload, layout, device_type))
        gradients = workload.item_bytes * self._by_autograd(self.model.anatomy.embedding)
        return lookup._replace(backward_work=lookup.backward_work + gradients)

    def tensor_traffic(self, workload: Workload, layout: Layout) -> dict[str, int]:
        vocabulary = self.model.anatomy.vocabulary
        width = self.model.shapes[vocabulary.embedding][1] if vocabulary else 0
        return {"all_reduce": 2 * micro_batch_tokens(workload, layout) * width * workload.item_bytes}

    def build(self, rank: "Rank", index: int) -> "Block":
        from meshwright.models.wrapped.blocks import Embedding

        return Embedding(rank, index)


class HeadSpec(_EndSpec):
    def params(self, tp: int, tp_index: int) -> list[Param]:
        return self._params(self.model.anatomy.head, tp, tp_index)

    def cost(self, seq_len: int, tp: int, tp_index: int) -> BlockCost:
        anatomy = self.model.anatomy
        others = sum(
            math.prod(m.shape) for m in anatomy.head if len(m.shape) > 1 and m.name not in anatomy.vocabulary_params
        )
        if anatomy.vocabulary:
            cost = head_cost(anatomy.vocabulary.output, self.model.shapes[anatomy.vocabulary.output], tp, tp_index)
        else:
            cost = head_cost("", (self.model.vocab, self.model.hidden), 1, 0)._replace(linears=())
        return cost._replace(other_macs=others, autograd=True)

    def memory(self, workload: Workload, layout: Layout, tp_index: int, device_type: DeviceType) -> BlockMemory:
        sizes, anatomy = StreamTensors(workload, layout, device_type), self.model.anatomy
        # Autograd keeps the final norm's input in fp32, its result, and the gradients of all other parameters.
        work = sizes.stream + FP32 * sizes.stream_count + sizes.item * self._by_autograd(anatomy.head)
        if not anatomy.vocabulary:
            return BlockMemory(backward_work=work + sizes.tokens * self.model.vocab * (3 * FP32 + sizes.item % FP32))
        chunked = head_memory(sizes, self.cost(workload.seq_len, layout.tp, tp_index), bool(anatomy.vocabulary.cap))
        return BlockMemory(backward_work=work + chunked.backward_work)

    def tensor_traffic(self, workload: Workload, layout: Layout) -> dict[str, int]:
        if not (vocabulary := self.model.anatomy.vocabulary):
            return {}
        summed = micro_batch_tokens(workload, layout) * self.model.shapes[vocabulary.output][1] * workload.item_bytes
        return {"all_reduce": summed, "all_gather": loss_traffic(workload, layout)}

    def build(self, rank: "Rank", index: int) -> "Head":
        from meshwright.models.wrapped.blocks import OutputHead

        return OutputHead(rank, index)
