"""What routed experts keep of one micro-batch, and what they need while their backward pass runs."""

from meshwright.cluster.hardware import DeviceType
from meshwright.models.llama.memory import LayerTensors
from meshwright.models.vocabulary import FP32, StreamTensors
from meshwright.spec.block import BlockCost, BlockMemory, ExpertsCost
from meshwright.spec.experts import wave_shares
from meshwright.spec.layout import Layout
from meshwright.spec.workload import Workload, busiest_load, micro_batch_tokens, routed_tokens

_INT64 = 8


def gathered_stream_bytes(workload: Workload, layout: Layout, width: int | None = None) -> int:
    """Of all tensor ranks' routed tokens, padded to equal shares, where the stream is not split."""
    rows = -(-micro_batch_tokens(workload, layout) // layout.tp) * layout.tp
    return rows * (width or workload.model.hidden) * workload.item_bytes


class ExpertTensors:
    """On the rank that gets the most tokens, in bytes."""

    def __init__(self, sizes: StreamTensors, experts: ExpertsCost) -> None:
        workload, layout, item = sizes.workload, sizes.layout, sizes.item
        tokens, waves = routed_tokens(workload, layout, 0), wave_shares(experts.total, layout.ep)
        copies, self._recompute = tokens * experts.top_k, layout.recompute
        rows = round(copies * busiest_load(workload, experts.total, layout.ep))
        self.logits = tokens * experts.total * FP32
        self.routing = (3 * copies + (len(waves[0][0]) > 1 and layout.ep > 1) * rows) * _INT64
        """The choices and the orders of the copies, which every kind of recomputation keeps."""
        sent, arrived = copies * experts.up.inputs * item, rows * experts.up.inputs * item
        projected, mixed = rows * experts.up.outputs * item, rows * experts.down.inputs * item
        self.saved = rows * FP32 + projected + (0 if sizes.selective else arrived)
        self.deferred = rows * FP32 + 2 * arrived + projected + mixed

        # Unfused, the activation's backward pass holds three fp32 tensors at once, and casts its operands.
        unfused = 3 * FP32 * mixed // item + (item < FP32) * (FP32 + item) * projected // item
        activation = mixed + projected + (unfused if sizes.eager else mixed)
        # The grouped kernel writes a wave's weight gradient out, and it is added from there.
        product = (not sizes.eager and item < FP32) * len(waves[0][0]) * experts.up.inputs * experts.up.outputs * item
        incoming = (1 + sizes.selective) * arrived
        if layout.ep == 1:
            self.work = incoming + max(activation, mixed + arrived + product)
        else:
            # A wave's tensors, while the other's are on their way. Those that leave are kept until they have arrived.
            leaving = (1 + sizes.selective) * sent * (len(waves) - 1)
            returning = sent + (mixed + 2 * arrived) // len(waves) + product
            self.work = incoming + leaving + max(activation // len(waves), returning)

    def added_to(self, layer: BlockMemory) -> BlockMemory:
        """For a layer with autograd, whose other tensors were traced."""
        is_redone = self._recompute == "full"
        kept, work = self.routing + self.saved * (not is_redone), self.work + self.saved * is_redone
        return BlockMemory(layer.kept + kept, layer.backward_work + work, deferred=layer.deferred + self.deferred)


class SparseTensors(LayerTensors):
    def __init__(
        self, workload: Workload, layout: Layout, device_type: DeviceType, cost: BlockCost, qk_norm: bool
    ) -> None:
        super().__init__(workload, layout, device_type, cost, qk_norm)
        assert cost.experts is not None
        self._experts, self._has_shared = ExpertTensors(self, cost.experts), len(cost.linears) > 2

    def memory(self) -> BlockMemory:
        memory, routing = super().memory(), self._experts.routing
        return memory._replace(kept=memory.kept + routing)

    def mlp_saved(self) -> int:
        """A shared expert's output is kept for its gate's gradient."""
        return super().mlp_saved() + self._experts.logits + self._experts.saved + self._has_shared * self.stream

    def mlp_work(self) -> int:
        routed = (1 + self.selective + self._has_shared) * self.stream + self._experts.work
        return max(super().mlp_work(), routed)

    def deferred(self) -> int:
        return super().deferred() - (0 if self._has_shared else 2 * self._stream_operand) + self._experts.deferred
