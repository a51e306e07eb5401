"""The CUDA branches against torch's own shape functions, which the emulated card does not consult."""

import subprocess
import sys

import pytest
import torch

from meshwright.ops import attention
from tests.ops.attention_cases import (
    SHAPES,
    attention_inputs,
)
from tests.ops.calls import moved

each_shape = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)


@pytest.fixture(params=["cudnn", "flash", "efficient"])
def kernel(request, monkeypatch):
    monkeypatch.setattr(attention, "choose_kernel", lambda *_: request.param)
    return request.param


@each_shape
@pytest.mark.usefixtures("kernel")
def test_attention_fits_the_shapes_that_torch_declares(shape):
    dout, q, k, v = moved(attention_inputs(shape, torch.bfloat16), "meta")
    k, v = k[:, ::2], v[:, ::2]
    out, lse = attention.attend(q, k, v, causal=False)
    assert (out.shape, lse.shape, lse.dtype) == (q.shape, q.shape[:3], torch.float32)
    grads = attention.attend_backward(dout, q, k, v, out, lse, causal=False)
    assert [(grad.shape, grad.dtype) for grad in grads] == [(x.shape, x.dtype) for x in (q, k, v)]


@pytest.mark.slow
def test_the_server_that_forks_the_ranks_never_touches_cuda():
    """A process forked after the driver has started cannot use it, and even `is_available` starts it."""
    program = (
        "import os, torch\n"
        "torch.cuda.is_available = torch.cuda.device_count = torch.cuda._lazy_init = lambda: os._exit(3)\n"
        "import meshwright.launch.local"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
