import pytest
import torch

from meshwright.ops.attention import attend, kernel_for
from meshwright.ops.choice import CHOICE
from tests.ops.attention_cases import (
    SHAPES,
    assert_merged_blocks_are_right,
    assert_whole_block_is_right,
    attention_inputs,
)

each_shape = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
each_precision = pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-6), (torch.bfloat16, 1e-2)])


@each_shape
@each_precision
@pytest.mark.parametrize("causal", [True, False])
def test_one_block(shape, dtype, tolerance, causal):
    assert_whole_block_is_right(attention_inputs(shape, dtype), causal, tolerance)


@each_shape
@each_precision
def test_blocks_merge_into_the_whole(shape, dtype, tolerance):
    assert_merged_blocks_are_right(attention_inputs(shape, dtype), tolerance)


@pytest.mark.parametrize(("queries", "keys"), [(35, 70), (70, 35), (1, 2)])
def test_rectangular_block(queries, keys):
    dout, q, k, v = attention_inputs(SHAPES["grouped"])
    assert_whole_block_is_right((dout[:, :queries], q[:, :queries], k[:, :keys], v[:, :keys]), False, 2e-6)


@pytest.mark.parametrize("strided", range(4), ids=["dout", "q", "k", "v"])
def test_strided_channels(strided):
    inputs = attention_inputs(SHAPES["grouped"])
    inputs[strided] = inputs[strided].repeat_interleave(2, dim=-1)[..., ::2]
    assert_whole_block_is_right(inputs, True, 2e-6)


def test_merging_survives_scores_that_overflow_exp():
    dout, q, k, v = attention_inputs(SHAPES["grouped"])
    assert_merged_blocks_are_right((dout, 60 * q, k, v), 1e-4)


@pytest.mark.slow
@each_precision
@pytest.mark.parametrize("shape", [(2, 150, 4, 2, 64), (1, 64, 2, 2, 64), (1, 14, 2, 1, 64)], ids=str)
def test_the_tiled_kernel(shape, dtype, tolerance, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    CHOICE.compile, CHOICE.rejected = True, {"merge_attention": "not worth compiling here"}
    dout, q, k, v = inputs = attention_inputs(shape, dtype)
    if kernel_for(q, k, True) != "tiled":
        pytest.skip("this processor is left to torch's kernel")
    assert_whole_block_is_right(inputs, True, tolerance)
    assert_merged_blocks_are_right((dout, 10 * q, k, v), 5 * tolerance)
    assert_whole_block_is_right((dout[:, ::2], q[:, ::2], k, v), False, tolerance)
    k[0, 1, 0, 5] = torch.nan
    assert attend(q, k, v, True)[0].isnan().any(-1)[0, :2, 0].tolist() == [False, True]
