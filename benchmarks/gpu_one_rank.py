"""The parts of gpu.py that time one rank of a larger job. No byte travels, so they show compute only."""

import math
from dataclasses import dataclass
from functools import partial
from unittest.mock import patch

import torch
import torch.distributed as dist
from bare_step import BareStep, take_turns, timed
from torch.testing._internal.distributed.fake_pg import FakeStore

from meshwright.cluster.presets import datasheet_peak_flops
from meshwright.comm.group import Group, Pending
from meshwright.ops.device import device_name, peak_memory_bytes
from meshwright.parallel.context import ring_attention, ring_attention_backward
from meshwright.planner.flops import flops_per_token

CP, TP, DP = 8, 8, 8
RING_TARGET = 1.15
WARM_UP_STEPS = 2


@dataclass
class _EchoRing:
    """Hands a rank its own block as its neighbour's."""

    size: int
    index: int

    def shift(self, tensor, purpose):
        return Pending(tensor)


def _attention(shape, ring, device):
    """One layer's, forward and backward, with the ring's merges and copies."""
    positions, head_dim = shape.seq_len // ring.size, shape.hidden // shape.heads
    normal = partial(torch.randn, dtype=torch.bfloat16, device=device)
    q, dout = normal(2, 1, positions, shape.heads, head_dim)
    kv = normal(2, 1, positions, shape.kv_heads, head_dim)

    def work():
        ring_attention_backward(ring, dout, q, kv, *ring_attention(ring, q, kv, mask=None), mask=None)

    return partial(timed, work, device)


def ring(shape, options):
    """The slowest rank sets the pace, so it is the one that counts."""
    trials = {index: _attention(shape, _EchoRing(CP, index), options.device) for index in range(CP)}
    trials["unsplit"] = _attention(shape, _EchoRing(1, 0), options.device)
    seconds = take_turns(trials, options.steps, WARM_UP_STEPS).seconds
    unsplit = seconds.pop("unsplit")
    print(f"unsplit at {shape.seq_len:,} tokens: {unsplit * 1e3:.1f} ms")
    print(f"each rank of cp={CP}, compute only:", *(f"{own * 1e3:.1f}" for own in seconds.values()), "ms")
    ratio = max(seconds.values()) / (unsplit / CP)
    return {
        f"the slowest costs {ratio:.3f}x its share of unsplit, for a target of {RING_TARGET}x": ratio <= RING_TARGET
    }


def _keep_own_term(group, whole, purpose, out=None):
    """The fake group of torch 2.11 leaves a reduce-scatter's result unwritten, and a NaN would skip the update."""
    own = whole.chunk(group.size)[group.index]
    return Pending(own.clone() if out is None else out.copy_(own))


def large_model(shape, options):
    """A tensor rank's state is too large for one card, so ZeRO-3 cuts it over `DP` ranks too."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=TP * DP)
    layout = [f"layout.tp={TP}", f"layout.dp={DP}", "layout.zero=3", f"train.global_batch={2 * DP}"]
    with patch.object(Group, "reduce_scatter", _keep_own_term):
        step = BareStep(shape, *layout, "train.precision=bf16", *options.settings, device=options.device)
        turns = take_turns({"step": partial(timed, step, options.device)}, options.steps, WARM_UP_STEPS)
        seconds, results = turns.seconds, turns.results
    dist.destroy_process_group()
    tokens_per_s = step.global_tokens / seconds["step"] / (TP * DP)
    flops, peak = (
        tokens_per_s * flops_per_token(step.model, shape.seq_len),
        datasheet_peak_flops(device_name(options.device)),
    )
    print(f"one rank of {step.layout}, on a fake process group: COMPUTE ONLY")
    print(
        f"{seconds['step']:.3f} s a step, {tokens_per_s:,.0f} tokens/s a device, {flops / 1e12:.4g} TFLOP/s"
        + (f" (MFU {flops / peak:.1%})" if peak else "")
        + f", {peak_memory_bytes(options.device) / 2**30:.1f} GiB"
    )
    return {"every timed step was finite, and so did its update": math.isfinite(sum(map(sum, results["step"])))}
