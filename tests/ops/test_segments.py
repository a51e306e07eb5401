"""On CPU, and against torch's shape functions for CUDA. The CUDA kernels run in tests/gpu."""

import pytest
import torch

from meshwright.ops import attention, packed
from meshwright.ops.segments import attend_within, attend_within_backward
from tests.ops.attention_cases import SHAPES, attention_inputs
from tests.ops.calls import moved
from tests.ops.segment_cases import PATTERNS, assert_segments_are_right, documents, segments_of

pytestmark = pytest.mark.parametrize("pattern", PATTERNS)
each_shape = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)


@each_shape
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-6), (torch.bfloat16, 2e-2)])
def test_on_cpu(pattern, shape, dtype, tolerance):
    assert_segments_are_right(attention_inputs(shape, dtype), pattern, tolerance)


@pytest.mark.parametrize("kernel", ["flash", "efficient"])
def test_tensors_without_contents_pass_so_the_host_reads_nothing(monkeypatch, pattern, kernel):
    monkeypatch.setattr(attention, "choose_kernel", lambda *_: kernel)
    monkeypatch.setattr(packed, "to_device", torch.Tensor.to)
    dout, q, k, v = moved(attention_inputs(SHAPES["grouped"], torch.bfloat16), "meta")
    segments, causal = segments_of(pattern, q), pattern is documents
    out, lse = attend_within(segments, q, k, v, causal)
    assert (out.shape, lse.shape, lse.dtype) == (q.shape, q.shape[:3], torch.float32)
    grads = attend_within_backward(segments, dout, q, k, v, out, lse, causal)
    assert [(grad.shape, grad.dtype) for grad in grads] == [(x.shape, x.dtype) for x in (q, k, v)]
