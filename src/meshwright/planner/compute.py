"""How long one device takes over its share of a layer, the embedding and the output layer, traffic aside."""

import math
from functools import lru_cache
from typing import NamedTuple

from meshwright.cluster.hardware import Device
from meshwright.planner import constants
from meshwright.spec.layout import Layout
from meshwright.spec.workload import Workload, widest

_REFERENCE_SIZE = 8192  # The matrices' side and the sequence length at which a `Device` has its rates.
_REFERENCE_HEAD_DIM = 128
_ATTENTION_BACKWARD = 2.5  # Five products for the forward pass's two.
_FP32_ATTENTION_SHARE = 0.4  # Of a matrix product's rate, as measured on a CPU.
_OPTIMIZER_BYTES = 42  # AdamW 28, the norm 4, the clipped gradient 4, and 6 to refresh the working weights.
_ONE_PASS_BYTES = 34  # The clipped gradient is not written, and the master weights are not read again.
_FP8_SPEEDUP = 1192 / 679  # An H100's sustained TFLOP/s in fp8 and in bf16.
_QUANTIZE_BYTES = 4  # An element is read, and written in one byte in each of two layouts.


class Passes(NamedTuple):
    forward_s: float
    backward_s: float


class Product(NamedTuple):
    """A linear layer."""

    forward_s: float
    input_grad_s: float
    weight_grad_s: float


class Work(NamedTuple):
    """For one micro-batch."""

    layer: Passes
    embedding: Passes
    output: Passes
    products: tuple[Product, ...]
    """Up and down for attention, then for the MLP."""
    attention: Passes
    selective_s: float
    """What selective recomputation adds to a layer's backward pass."""
    full_s: float


def matmul_s(device: Device, rows: float, columns: float, depth: float, item_bytes: int = 2, count: int = 1) -> float:
    """`count` products of [rows, depth] by [depth, columns], in one kernel."""
    rate = device.fp32_flops if item_bytes == 4 else device.matmul_flops
    outputs = count * rows * columns
    terms = outputs * depth
    if device.type == "cuda":
        # Small products get small tiles, which bounds the waste.
        terms = (outputs + min(outputs, constants.TAIL_OUTPUTS)) * (depth + constants.RAMP_DEPTH)
        rate *= (1 + constants.TAIL_OUTPUTS / _REFERENCE_SIZE**2) * (1 + constants.RAMP_DEPTH / _REFERENCE_SIZE)
    moved_bytes = item_bytes * (outputs + count * depth * (rows + columns))
    return device.kernel_overhead_s + max(2 * terms / rate, moved_bytes / device.memory_bandwidth)


def _fp8_matmul_s(device: Device, rows: float, columns: float, depth: float) -> float:
    """A CPU has no fp8 arithmetic, and computes in fp32."""
    if device.type == "cpu":
        return matmul_s(device, rows, columns, depth, item_bytes=4)
    return matmul_s(device, rows, columns, depth) / _FP8_SPEEDUP


def optimizer_s(
    workload: Workload, device: Device, held_parameters: float, owned_parameters: float, buckets: int
) -> float:
    """Clearing the gradients that a rank holds, and updating the parameters that it owns."""
    update_bytes = _ONE_PASS_BYTES if workload.traits.one_pass_update else _OPTIMIZER_BYTES
    moved_bytes = 4 * held_parameters + update_bytes * owned_parameters
    return moved_bytes / device.memory_bandwidth + 6 * buckets * device.kernel_overhead_s


def slowest_device(device: Device, layout: Layout) -> float:
    """The devices of a stage meet in collectives, and so go at the pace of the slowest of a normal sample."""
    if device.type == "cpu":
        return 1.0
    return 1 + constants.SPEED_SPREAD * math.sqrt(2 * math.log(layout.tp * layout.cp * layout.dp))


def host_s(workload: Workload, layout: Layout) -> float:
    """Launching a layer's kernels, both ways."""
    if workload.traits.cuda_graphs:
        return 0.0
    collectives = layout.tp_chunks * (0 if layout.tp == 1 else 4 if layout.sequence_parallel else 2)
    # Beyond one launch for each of the four products: further chunks, and the cast of an operand for fp8.
    chunks, scalings = 4 * (layout.tp_chunks - 1), 4 * (workload.precision == "fp8")
    forward = 11 + collectives + chunks + scalings + 3 * (layout.cp - 1)
    backward = 18 + 1.5 * collectives + chunks + 2.5 * scalings + 6 * (layout.cp - 1)
    launches = forward * (2 if layout.recompute == "full" else 1) + backward
    return launches * (constants.AUTOGRAD_LAUNCH_S if workload.traits.autograd else constants.LAUNCH_S)


@lru_cache(maxsize=4096)
def work(
    workload: Workload, device: Device, tp: int, cp: int, micro_batch: int, sequence_parallel: bool, chunks: int
) -> Work:
    model, traits, item_bytes = workload.model, workload.traits, workload.item_bytes
    share, hidden = widest(model, tp), model.hidden
    tokens = micro_batch * workload.seq_len / cp
    stream = tokens * hidden / (tp if sequence_parallel else 1)
    qkv_width = (share.heads + 2 * share.kv_heads) * model.head_dim
    up_width = share.mlp * (2 if traits.gated_mlp else 1)
    repeats = 1 if traits.fused_pointwise else constants.UNFUSED_PASSES
    if device.type == "cpu":
        repeats = constants.CPU_PASSES

    def pointwise_s(elements: float, kernels: int) -> float:
        return repeats * (elements * item_bytes / device.memory_bandwidth + kernels * device.kernel_overhead_s)

    def product(inputs: int, outputs: int, chunks: int = 1, in_fp8: bool = False) -> Product:
        rows, accumulate_s = tokens / chunks, 8 * inputs * outputs / device.memory_bandwidth
        if in_fp8:
            # x and dy are cast once each. The weight gradient is written out in fp32, and added in a pass of its own.
            cast_x_s, cast_dy_s = (pointwise_s(tokens * n * _QUANTIZE_BYTES / item_bytes, 3) for n in (inputs, outputs))
            return Product(
                chunks * _fp8_matmul_s(device, rows, outputs, inputs) + cast_x_s,
                chunks * _fp8_matmul_s(device, rows, inputs, outputs) + cast_dy_s,
                _fp8_matmul_s(device, outputs, inputs, tokens) + 1.5 * accumulate_s,
            )
        return Product(
            chunks * matmul_s(device, rows, outputs, inputs, item_bytes),
            chunks * matmul_s(device, rows, inputs, outputs, item_bytes),
            max(matmul_s(device, outputs, inputs, tokens, item_bytes), accumulate_s),
        )

    matrices = ((hidden, qkv_width), (share.heads * model.head_dim, hidden), (hidden, up_width), (share.mlp, hidden))
    products = tuple(product(*matrix, chunks, in_fp8=workload.precision == "fp8") for matrix in matrices)
    attention = (_fused_attention if traits.fused_attention else _unfused_attention)(
        workload, device, share.heads, cp, micro_batch
    )
    # Elements read and written by the two norms with their residual sums, the rotation and the activation.
    masks = 2 * stream if workload.dropout else 0
    activation = tokens * (up_width + share.mlp)
    forward_s = attention.forward_s + pointwise_s(9 * stream + masks + 2 * tokens * qkv_width + activation, 5)
    backward_s = attention.backward_s + pointwise_s(
        12 * stream + 2 * masks + 2 * tokens * qkv_width + activation + tokens * up_width, 8
    )
    forward_s += sum(p.forward_s for p in products)
    backward_s += sum(p.input_grad_s + p.weight_grad_s for p in products)

    selective_s = pointwise_s(4 * stream + activation, 3) if traits.fused_attention else attention.forward_s
    if traits.selective_products:
        selective_s += sum(p.forward_s for p in products) / 2

    logits = product(hidden, share.vocab)
    logits_s = logits.forward_s + pointwise_s(2 * stream + tokens * share.vocab, 4)
    logits_grad_s = logits.input_grad_s + logits.weight_grad_s + pointwise_s(4 * stream + 2 * tokens * share.vocab, 4)
    return Work(
        layer=Passes(forward_s, backward_s),
        embedding=Passes(pointwise_s(4 * tokens * hidden, 4), pointwise_s(10 * tokens * hidden, 4)),
        output=Passes(0.0, logits_s + logits_grad_s) if traits.chunked_loss else Passes(logits_s, logits_grad_s),
        products=products,
        attention=attention,
        selective_s=selective_s,
        full_s=forward_s - (0 if traits.recomputes_last_product else products[-1].forward_s),
    )


def _fused_attention(workload: Workload, device: Device, heads: int, cp: int, micro_batch: int) -> Passes:
    """A block for each rank of the ring, and after all but the first a merge in fp32."""
    head_dim, seq_len = workload.model.head_dim, workload.seq_len
    queries = micro_batch * seq_len / cp * heads * head_dim
    rate, keys = device.attention_flops, seq_len / 2
    if workload.item_bytes == 4:
        rate = _FP32_ATTENTION_SHARE * device.fp32_flops
    if device.type == "cuda":
        keys += constants.ATTENTION_RAMP_KEYS * (cp + 1) / 2
        # The softmax costs the same for a narrow head as for a wide one.
        rate *= (1 + 2 * constants.ATTENTION_RAMP_KEYS / _REFERENCE_SIZE) * min(
            1, head_dim / _REFERENCE_HEAD_DIM
        ) ** 0.3
    forward_s = 12 * queries * keys / rate / (1 + _ATTENTION_BACKWARD)
    merges_s = (cp - 1) * (10 * queries / device.memory_bandwidth + 3 * device.kernel_overhead_s)
    extra_s = device.kernel_overhead_s + merges_s
    return Passes(forward_s + extra_s, _ATTENTION_BACKWARD * forward_s + extra_s)


def _unfused_attention(workload: Workload, device: Device, heads: int, cp: int, micro_batch: int) -> Passes:
    head_dim, keys, item_bytes = workload.model.head_dim, workload.seq_len, workload.item_bytes
    queries, count = keys / cp, micro_batch * heads
    scores_s = matmul_s(device, queries, keys, head_dim, item_bytes, count)
    values_s = matmul_s(device, queries, head_dim, keys, item_bytes, count)
    softmax_s = constants.SCORE_PASSES * count * queries * keys * item_bytes / device.memory_bandwidth
    return Passes(scores_s + values_s + softmax_s, 2 * (scores_s + values_s) + softmax_s)
