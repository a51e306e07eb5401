"""On CPU, and on CUDA as far as can be known without a card. The real kernels run in tests/gpu."""

from itertools import pairwise

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from meshwright.kernels import attention
from meshwright.kernels.segments import attend_within, attend_within_backward
from tests.kernels.attention_cases import SHAPES, attention_inputs
from tests.kernels.calls import moved
from tests.kernels.segment_cases import PATTERNS, assert_segments_are_right, documents, segments_of
from tests.kernels.test_cuda_calls import StandIn

aten = torch.ops.aten
pytestmark = pytest.mark.parametrize("pattern", PATTERNS)
each_shape = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
# The positional arguments in torch 2.11. Later releases must still begin with them.
SIGNATURES = {
    aten._flash_attention_forward.default: "query key value cum_seq_q cum_seq_k max_q max_k dropout_p is_causal "
    "return_debug_mask",
    aten._flash_attention_backward.default: "grad_out query key value out logsumexp cum_seq_q cum_seq_k max_q max_k "
    "dropout_p is_causal rng_state unused",
}


class VariableLengthStandIn(TorchDispatchMode):
    """Answers flash attention's variable-length operators with the CPU's arithmetic, under their conditions."""

    calls = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator not in SIGNATURES:
            return operator(*args, **kwargs or {})
        self.calls += 1
        names = SIGNATURES[operator].split()
        assert [argument.name for argument in operator._schema.arguments if not argument.kwarg_only] == names
        assert kwargs.keys() == {"scale"}
        given = dict(zip(names, args, strict=True))
        q, k, v, causal = given["query"], given["key"], given["value"], given["is_causal"]
        assert (q.ndim, q.shape[2] % 8, given["dropout_p"]) == (3, 0, 0)
        assert all(x.is_contiguous() for x in args if isinstance(x, torch.Tensor))
        results = []
        for queries, keys in zip(self._cuts(given, "q", len(q)), self._cuts(given, "k", len(k)), strict=True):
            # Flash attention would align a causal rectangle at the other corner.
            assert not causal or queries == keys
            own = [x[None, at].transpose(1, 2) for x, at in ((q, queries), (k, keys), (v, keys))]
            if "grad_out" in given:
                assert (given["logsumexp"].shape, given["rng_state"].dtype) == ((q.shape[1], len(q)), torch.uint64)
                dout, out = (given[name][None, queries].transpose(1, 2) for name in ("grad_out", "out"))
                tensors = (dout, *own, out, given["logsumexp"][None, :, queries])
                results.append(
                    aten._scaled_dot_product_flash_attention_for_cpu_backward(*tensors, 0.0, causal, **kwargs)
                )
            else:
                results.append(aten._scaled_dot_product_flash_attention_for_cpu(*own, 0.0, causal, **kwargs))
        joined = [torch.cat(parts, dim=2)[0].transpose(0, 1).contiguous() for parts in zip(*results, strict=True)]
        return tuple(joined) if "grad_out" in given else (joined[0], joined[1].t().contiguous(), None, None, None)

    @staticmethod
    def _cuts(given, side, total):
        bounds, longest = given[f"cum_seq_{side}"], given[f"max_{side}"]
        assert (bounds.dtype, bounds[0], bounds[-1]) == (torch.int32, 0, total)
        assert 0 < bounds.diff().min() <= bounds.diff().max() <= longest != 1
        return [slice(*pair) for pair in pairwise(bounds.tolist())]


@each_shape
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-6), (torch.bfloat16, 2e-2)])
def test_on_cpu(pattern, shape, dtype, tolerance):
    assert_segments_are_right(attention_inputs(shape, dtype), pattern, tolerance)


@each_shape
def test_flash_attention_is_called_once_in_each_direction(monkeypatch, pattern, shape):
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    for kernel in ("cudnn", "flash"):
        monkeypatch.setattr(torch.backends.cuda, f"can_use_{kernel}_attention", lambda _: True)
    with VariableLengthStandIn() as operators:
        assert_segments_are_right(attention_inputs(shape), pattern, 2e-6)
    assert operators.calls == 2


@each_shape
def test_fp32_on_cuda_takes_the_segments_one_by_one(monkeypatch, pattern, shape):
    monkeypatch.setattr(attention, "choose_kernel", lambda *_: "efficient")
    with StandIn() as operators:
        assert_segments_are_right(attention_inputs(shape), pattern, 2e-6)
    assert operators.answered == {"efficient_attention", "efficient_attention_backward"}


@pytest.mark.parametrize("kernel", ["flash", "efficient"])
def test_tensors_without_contents_pass_so_the_host_reads_nothing(monkeypatch, pattern, kernel):
    monkeypatch.setattr(attention, "choose_kernel", lambda *_: kernel)
    monkeypatch.setattr(attention, "to_device", torch.Tensor.to)
    dout, q, k, v = moved(attention_inputs(SHAPES["grouped"], torch.bfloat16), "meta")
    segments, causal = segments_of(pattern, q), pattern is documents
    out, lse = attend_within(segments, q, k, v, causal)
    assert (out.shape, lse.shape, lse.dtype) == (q.shape, q.shape[:3], torch.float32)
    grads = attend_within_backward(segments, dout, q, k, v, out, lse, causal)
    assert [(grad.shape, grad.dtype) for grad in grads] == [(x.shape, x.dtype) for x in (q, k, v)]
