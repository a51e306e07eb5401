"""What one micro-batch keeps on a rank, and what each kind of block needs while its backward pass runs."""

from typing import NamedTuple

from meshwright.cluster.hardware import DeviceType
from meshwright.spec.layout import Layout
from meshwright.spec.partition import LOSS_CHUNK_TOKENS
from meshwright.spec.workload import Widths, Workload, micro_batch_tokens, stream_rows

_FP32 = 4


class Footprint(NamedTuple):
    """In bytes."""

    stream: int
    """The rank's rows of the residual stream, which is also what crosses a stage's boundary."""
    kept: int
    """By each layer, from its forward pass to its backward pass."""
    layer_work: int
    """On top of that, at the peak of a layer's backward pass."""
    loss_work: int
    embedding_work: int
    lookup_work: int
    """Of the embedding's forward pass."""
    postponed: int
    """By each layer, from its backward pass to its weight gradients."""


def footprint(workload: Workload, layout: Layout, share: Widths, device_type: DeviceType) -> Footprint:
    tensors = _Tensors(workload, layout, share, device_type)
    saved = tensors.attention_saved() + tensors.mlp_saved()
    kept = tensors.stream if layout.recompute == "full" else saved
    # The MLP's tensors are gone by the time that attention goes backward.
    work = max(tensors.mlp_work(), tensors.attention_work() - tensors.mlp_saved())
    ends = tensors.loss_work(), tensors.embedding_work(), tensors.lookup_work()
    return Footprint(tensors.stream, kept, saved - kept + work, *ends, tensors.postponed())


class _Tensors:
    """Sizes are in bytes, and counts in elements. A CPU run may be uncompiled, so its fp32 intermediates count too."""

    def __init__(self, workload: Workload, layout: Layout, share: Widths, device_type: DeviceType) -> None:
        model, item = workload.model, workload.item_bytes
        self._workload, self._layout, self._share, self._item = workload, layout, share, item
        self._tokens = tokens = micro_batch_tokens(workload, layout)
        self._chunk_tokens = min(tokens, LOSS_CHUNK_TOKENS[device_type]) if workload.traits.chunked_loss else tokens
        self._eager = device_type == "cpu"
        self._widened = _FP32 if self._eager and item < _FP32 else 0
        """Bytes an element for the fp32 copy of an operand."""
        self._fp8 = workload.precision == "fp8"
        self._operand = 1 if self._fp8 else item
        """Bytes an element for what is kept of a GEMM's operand."""
        self._lean = layout.recompute == "selective" and workload.traits.fused_attention

        self._stream_count = stream_rows(workload, layout) * model.hidden
        self._whole_count = tokens * model.hidden
        self._q_count = tokens * share.heads * model.head_dim
        self._kv_count = 2 * tokens * share.kv_heads * model.head_dim
        self._mlp_count = tokens * share.mlp
        self._up_count = self._mlp_count * (2 if workload.traits.gated_mlp else 1)

        self.stream = self._stream_count * item
        self._whole = self._whole_count * item
        is_split = layout.sequence_parallel and layout.tp > 1
        self._gathered = self._whole if is_split else 0
        self._stream_operand = self.stream if is_split else self._stream_count * self._operand
        # gloo's reduce-scatter receives every rank's term before it adds them.
        self._scattered = self.stream + self._eager * self._whole if is_split else 0

    def attention_saved(self) -> int:
        qkv = (self._q_count + self._kv_count) * self._item
        saved = self._branch_saved() + qkv + self._q_count * self._item
        if self._workload.model.qk_norm and not self._lean:
            saved += qkv
        if self._fp8 and not self._lean:
            saved += self._q_count
        if self._workload.traits.fused_attention:
            return saved + self._tokens * self._share.heads * _FP32
        return saved + (0 if self._layout.recompute == "selective" else self._scores())

    def mlp_saved(self) -> int:
        return (
            self._branch_saved() + self._up_count * self._item + (0 if self._lean else self._mlp_count) * self._operand
        )

    def postponed(self) -> int:
        """Both operands of each of the four products."""
        channels = 2 * self._q_count + self._kv_count + self._up_count + self._mlp_count
        return 4 * self._stream_operand + channels * self._operand

    def mlp_work(self) -> int:
        mixed, up = self._mlp_count * self._item, self._up_count * self._item
        down = self._gathered + (1 + self._lean) * mixed + self._weight_grad_work(self._mlp_count)
        # Unfused, SwiGLU's backward holds four fp32 tensors at once.
        gate = mixed + (4 * _FP32 * self._mlp_count + self._widened * self._up_count if self._eager else up)
        if self._fp8:
            # Its gradient, and that in both fp8 layouts.
            gate = max(gate, mixed + 2 * up)
        return self.stream + max(down, gate, self._up_work(self._up_count), self._norm_work())

    def attention_work(self) -> int:
        q, kv = self._q_count * self._item, self._kv_count * self._item
        if not self._workload.traits.fused_attention:
            core = 2 * q + kv + self._scores() * (2 if self._layout.recompute == "selective" else 1)
        elif self._layout.cp > 1:
            # dq adds up in fp32. Two KV blocks travel, and an fp32 gradient of one leaves while the next arrives.
            core = 3 * q + 4 * kv + _FP32 * (self._q_count + 2 * self._kv_count)
        else:
            core = 3 * q + 2 * kv + self._eager * (2 * q + self._widened * self._q_count)
        return 2 * self.stream + max(core, self._up_work(self._q_count + self._kv_count), self._norm_work())

    def loss_work(self) -> int:
        count = self._chunk_tokens * self._share.vocab
        # Unfused, the log-sum-exp takes their exponentials in fp32.
        logits = count * (self._item + self._widened + self._eager * _FP32)
        product = self.stream + self._gathered + self._whole + max(logits, self._scattered)
        return max(product, self._norm_work())

    def embedding_work(self) -> int:
        """This one is not fused on any device."""
        return self.stream + self._gathered + self._whole_count * _FP32 * (2 if self._item < _FP32 else 1)

    def lookup_work(self) -> int:
        return self._whole + max(self._whole, self._scattered)

    def _branch_saved(self) -> int:
        """The input, its norm and, in trainers that cannot make it again, the dropout mask."""
        stores_mask = self._workload.dropout and not self._workload.traits.fused_attention
        return self.stream + (0 if self._lean else self._stream_operand) + stores_mask * self._stream_count

    def _scores(self) -> int:
        """Unfused attention's softmax, and with dropout its mask and its result."""
        count = self._tokens * self._workload.seq_len * self._share.heads
        return count * (2 * self._item + 1 if self._workload.dropout else self._item)

    def _up_work(self, count: int) -> int:
        """The backward pass of a product that makes `count` elements from the stream."""
        operands = count * self._item + self._lean * self.stream + self._gathered
        return operands + self._whole + self._scattered + self._weight_grad_work(count)

    def _weight_grad_work(self, count: int) -> int:
        """Between the stream and `count` elements. fp8 makes a gradient that is then added."""
        operands = count + self._whole_count
        if not self._fp8:
            return self._widened * operands
        gradient = count // self._tokens * self._workload.model.hidden * _FP32
        return self._whole_count + max(gradient, self._eager * 2 * _FP32 * max(count, self._whole_count))

    def _norm_work(self) -> int:
        unfused = (3 * _FP32 + self._widened) * self._stream_count
        return (2 + self._lean) * self.stream + self._eager * unfused
