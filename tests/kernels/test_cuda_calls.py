"""What can be known of the CUDA branches without a card. The real kernels run in tests/gpu."""

import subprocess
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from meshwright.kernels import attention
from meshwright.kernels.linear import PLAIN
from tests.kernels.attention_cases import (
    SHAPES,
    assert_merged_blocks_are_right,
    assert_whole_block_is_right,
    attention_inputs,
)
from tests.kernels.calls import moved

aten = torch.ops.aten
each_shape = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)


@pytest.fixture(params=["cudnn", "flash", "efficient"])
def kernel(request, monkeypatch):
    monkeypatch.setattr(attention, "choose_kernel", lambda *_: request.param)
    return request.param


class StandIn(TorchDispatchMode):
    """Answers the CUDA attention operators with the CPU's arithmetic, in their layouts and under their conditions."""

    def __init__(self):
        super().__init__()
        self.answered = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.__name__.removeprefix("_scaled_dot_product_").removesuffix(".default")
        if not name.startswith(("cudnn", "flash", "efficient")):
            return operator(*args, **kwargs or {})
        self.answered.add(name)
        names = (argument.name.rstrip("_") for argument in operator._schema.arguments)
        given = dict(zip(names, args, strict=False))
        q, k, v, causal = given["query"], given["key"], given["value"], given.get("is_causal", False)
        is_cudnn, (batch, heads, positions, head_dim) = name.startswith("cudnn"), q.shape
        assert head_dim % 8 == 0
        is_efficient = name.startswith("efficient")
        assert not is_efficient or k.shape[1] == heads
        for x in (q, k, v, given.get("out", q), given.get("grad_out", q)):
            assert x.stride() == (x[0].numel(), head_dim, x.shape[1] * head_dim, 1)
        # The efficient kernel rounds the positions up to a multiple of 32.
        lse_shape = (
            (batch, heads, positions, 1) if is_cudnn else (batch, heads, positions + -positions % 32 * is_efficient)
        )
        stored = given.get("logsumexp", torch.full(lse_shape, torch.inf))
        assert (stored.shape, stored.stride(), stored.data_ptr() % 16) == (
            lse_shape,
            torch.empty(lse_shape).stride(),
            0,
        )
        lse = stored.flatten(2)[:, :, :positions]
        if "grad_out" in given:
            assert is_efficient or (given["max_q"], given["max_k"]) == (positions, k.shape[2])
            results = aten._scaled_dot_product_flash_attention_for_cpu_backward(
                given["grad_out"], q, k, v, given["out"], lse, 0.0, causal, **kwargs
            )
            return (*results, None) if is_efficient else results
        assert given.get("compute_log_sumexp", True)
        out, lse[...] = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, causal, **kwargs)
        return (
            (out, stored, None, None, positions, k.shape[2], None, None, None)
            if not is_efficient
            else (out, stored, None, None)
        )


@each_shape
def test_attention_is_right_around_the_operators(kernel, shape):
    with StandIn() as operators:
        assert_whole_block_is_right(attention_inputs(shape), True, 2e-6)
        assert_merged_blocks_are_right(attention_inputs(shape), 2e-6)
    assert operators.answered == {f"{kernel}_attention", f"{kernel}_attention_backward"}


@each_shape
@pytest.mark.usefixtures("kernel")
def test_attention_fits_the_shapes_that_torch_declares(shape):
    dout, q, k, v = moved(attention_inputs(shape, torch.bfloat16), "meta")
    k, v = k[:, ::2], v[:, ::2]
    out, lse = attention.attend(q, k, v, causal=False)
    assert (out.shape, lse.shape, lse.dtype) == (q.shape, q.shape[:3], torch.float32)
    grads = attention.attend_backward(dout, q, k, v, out, lse, causal=False)
    assert [(grad.shape, grad.dtype) for grad in grads] == [(x.shape, x.dtype) for x in (q, k, v)]


@pytest.mark.parametrize(("admitted", "expected"), [(True, "cudnn"), (False, "efficient")])
def test_torch_is_asked_about_cudnn_as_for_training(monkeypatch, admitted, expected):
    def answer(request):
        assert all([torch.is_grad_enabled(), request.query.requires_grad, request.is_causal, request.enable_gqa])
        return admitted

    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.backends.cuda, "can_use_cudnn_attention", answer)
    with torch.no_grad():
        assert attention.choose_kernel(torch.zeros(1, 4, 4, 8), torch.zeros(1, 2, 4, 8), causal=True) == expected


def test_a_deterministic_run_takes_flash_attention(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    for kernel in ("cudnn", "flash"):
        monkeypatch.setattr(torch.backends.cuda, f"can_use_{kernel}_attention", lambda _: True)
    assert attention.choose_kernel(torch.zeros(1, 4, 4, 8), torch.zeros(1, 2, 4, 8), causal=True) == "flash"


def test_the_weight_gradient_is_one_product_into_fp32(monkeypatch):
    grad, dy, x = torch.zeros(4, 6), torch.ones(8, 4).bfloat16(), torch.ones(8, 6).bfloat16()
    calls = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.is_view:
                return operator(*args)
            calls.append((operator, args[0] is kwargs["out"] is grad, args[1].shape, args[3]))
            return kwargs["out"]

    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    with Record():
        PLAIN.add_weight_grad(grad, dy, x)
    assert calls == [(aten.addmm.dtype_out, True, (4, 8), torch.float32)]


def test_the_server_that_forks_the_ranks_never_touches_cuda():
    """A process forked after the driver has started cannot use it, and even `is_available` starts it."""
    program = (
        "import os, torch\n"
        "torch.cuda.is_available = torch.cuda.device_count = torch.cuda._lazy_init = lambda: os._exit(3)\n"
        "import meshwright.launch.local"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
