"""What a hand-tuned layer keeps of one micro-batch, and what it needs while its backward pass runs."""

from meshwright.cluster.hardware import DeviceType
from meshwright.models.vocabulary import FP32, StreamTensors
from meshwright.spec.block import BlockCost, BlockMemory
from meshwright.spec.layout import Layout
from meshwright.spec.workload import Workload


class LayerTensors(StreamTensors):
    def __init__(
        self, workload: Workload, layout: Layout, device_type: DeviceType, cost: BlockCost, qk_norm: bool
    ) -> None:
        super().__init__(workload, layout, device_type)
        (attention,), mlp = cost.attention, cost.linears[2:]
        self._heads, self._qk_norm, self._fp8 = attention.heads, qk_norm, workload.precision == "fp8"
        self._slides = (attention.window or workload.seq_len) < workload.seq_len
        self._operand = 1 if self._fp8 else self.item
        """Bytes an element for what is kept of a GEMM's operand."""
        self._stream_operand = self.stream if layout.splits_sequence else self.stream_count * self._operand
        self._q_count = self.tokens * attention.heads * attention.head_dim
        self._kv_count = 2 * self.tokens * attention.kv_heads * attention.head_dim
        self._up_count, self._mlp_count = (self.tokens * mlp[0].outputs, self.tokens * mlp[1].inputs) if mlp else (0, 0)

    def memory(self) -> BlockMemory:
        saved = self.attention_saved() + self.mlp_saved()
        kept = self.stream if self.layout.recompute == "full" else saved
        # The MLP's tensors are gone by the time that attention goes backward.
        work = max(self.mlp_work(), self.attention_work() - self.mlp_saved())
        return BlockMemory(kept, saved - kept + work, deferred=self.deferred())

    def attention_saved(self) -> int:
        qkv = (self._q_count + self._kv_count) * self.item
        saved = self._branch_saved() + qkv + self._q_count * self.item
        if self._qk_norm and not self.selective:
            saved += qkv
        if self._fp8 and not self.selective:
            saved += self._q_count
        if self.workload.traits.fused_attention:
            return saved + self.tokens * self._heads * FP32
        return saved + (0 if self.layout.recompute == "selective" else self._scores())

    def mlp_saved(self) -> int:
        return (
            self._branch_saved()
            + self._up_count * self.item
            + (0 if self.selective else self._mlp_count) * self._operand
        )

    def deferred(self) -> int:
        """Both operands of each of the four products."""
        channels = 2 * self._q_count + self._kv_count + self._up_count + self._mlp_count
        return 4 * self._stream_operand + channels * self._operand

    def mlp_work(self) -> int:
        mixed, up = self._mlp_count * self.item, self._up_count * self.item
        down = self.gathered + (1 + self.selective) * mixed + self._weight_grad_work(self._mlp_count)
        # Unfused, SwiGLU's backward holds four fp32 tensors at once.
        gate = mixed + (4 * FP32 * self._mlp_count + self.widened * self._up_count if self.eager else up)
        if self._fp8:
            # Its gradient, and that in both fp8 layouts.
            gate = max(gate, mixed + 2 * up)
        return self.stream + max(down, gate, self._up_work(self._up_count), self.norm_work())

    def attention_work(self) -> int:
        q, kv = self._q_count * self.item, self._kv_count * self.item
        if not self.workload.traits.fused_attention:
            core = 2 * q + kv + self._scores() * (2 if self.layout.recompute == "selective" else 1)
        elif self.layout.cp > 1:
            # dq adds up in fp32. Two KV blocks travel, and an fp32 gradient of one leaves while the next arrives.
            core = 3 * q + 4 * kv + FP32 * (self._q_count + 2 * self._kv_count)
        else:
            core = 3 * q + 2 * kv + self.eager * (2 * q + self.widened * self._q_count)
        if self._slides:
            # The band's pieces are copies, two of each query and key, and their gradients add up in fp32.
            core += 6 * q + 4 * kv + FP32 * (3 * self._q_count + self._kv_count)
        return 2 * self.stream + max(core, self._up_work(self._q_count + self._kv_count), self.norm_work())

    def _branch_saved(self) -> int:
        """The input, its norm and, in trainers that cannot make it again, the dropout mask."""
        stores_mask = self.workload.dropout and not self.workload.traits.fused_attention
        return self.stream + (0 if self.selective else self._stream_operand) + stores_mask * self.stream_count

    def _scores(self) -> int:
        """Unfused attention's softmax, and with dropout its mask and its result."""
        count = self.tokens * self.workload.seq_len * self._heads
        return count * (2 * self.item + 1 if self.workload.dropout else self.item)

    def _up_work(self, count: int) -> int:
        """The backward pass of a product that makes `count` elements from the stream."""
        operands = count * self.item + self.selective * self.stream + self.gathered
        return operands + self.whole + self.scattered + self._weight_grad_work(count)

    def _weight_grad_work(self, count: int) -> int:
        """Between the stream and `count` elements. fp8 makes a gradient that is then added."""
        operands = count + self.whole_count
        if not self._fp8:
            return self.widened * operands
        gradient = count // self.tokens * self.workload.model.hidden * FP32
        return self.whole_count + max(gradient, self.eager * 2 * FP32 * max(count, self.whole_count))
