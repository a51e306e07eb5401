import pytest
import torch
from torch.nn import functional

from meshwright.models.llama.positions import rotation_table
from meshwright.models.llama.rope import Rope
from meshwright.ops.rope import HeadNorms, to_heads, to_heads_backward
from tests.ops.calls import assert_near, normal, wide

CPU = torch.device("cpu")


def turns(positions, head_dim, theta=10_000.0):
    """The rotations as complex numbers in fp64, [positions, 1, head_dim / 2]."""
    return torch.exp(1j * positions[:, None, None] * theta ** -(torch.arange(0, head_dim, 2).double() / head_dim))


def rotate(x, positions):
    turned = torch.complex(*x.chunk(2, dim=-1)) * turns(positions, x.shape[-1])
    return torch.cat([turned.real, turned.imag], dim=-1)


@pytest.mark.parametrize("qk_norm", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 5e-3)])
def test_heads_and_their_gradient(qk_norm, dtype, tolerance):
    positions = torch.tensor([2, 3, 4, 11, 12, 13])
    qkv, q_weight, k_weight, *grads = normal((12, 80), 8, 8, (2, 6, 6, 8), (2, 6, 2, 8), (2, 6, 2, 8), dtype=dtype)
    leaves = wide(qkv, q_weight, k_weight) if qk_norm else wide(qkv)
    q, k, v = leaves[0].view(2, 6, 10, 8).split([6, 2, 2], dim=2)
    if qk_norm:
        q, k = functional.rms_norm(q, [8], leaves[1], 0.1), functional.rms_norm(k, [8], leaves[2], 0.1)
    expected = rotate(q, positions), rotate(k, positions), v

    rotation, norms = rotation_table(Rope(), 8, positions, CPU), HeadNorms(q_weight, k_weight, 0.1) if qk_norm else None
    q, kv = to_heads(qkv, 2, rotation, norms)
    assert_near((q, *kv), expected, tolerance)
    actual = to_heads_backward(*grads, rotation, norms, qkv if qk_norm else None)
    assert_near(actual, torch.autograd.grad(expected, leaves, [grad.double() for grad in grads]), tolerance)


@pytest.mark.parametrize("position", [2048, 8191])
def test_late_positions_stay_accurate_in_bf16(position):
    """With angles in half precision, a cosine here would be off by most of its range."""
    positions = torch.tensor([position])
    rotation, expected = rotation_table(Rope(), 128, positions, CPU), turns(positions, 128)
    assert (torch.complex(*rotation[:2]) - expected).abs().max() < 1e-3
    q, _ = to_heads(torch.ones(1, 3 * 128, dtype=torch.bfloat16), 1, rotation, None)
    assert (q - rotate(torch.ones(128, dtype=torch.float64), positions)).abs().max() < 1e-2


@pytest.mark.parametrize(
    ("rope", "keys"),
    [
        (Rope(5e5, "linear", 4.0), {"rope_type": "linear"}),
        (
            Rope(5e5, "llama3", 8.0, 8192, (1.0, 4.0)),
            {
                "rope_type": "llama3",
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 8192,
            },
        ),
    ],
    ids=["linear", "llama3"],
)
def test_scaled_frequencies_equal_those_of_transformers(rope, keys):
    from transformers import LlamaConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    keys = keys | {"rope_theta": rope.theta, "factor": rope.factor}
    config = LlamaConfig(head_dim=128, max_position_embeddings=131_072, rope_parameters=keys)
    expected, _ = ROPE_INIT_FUNCTIONS[keys["rope_type"]](config)
    cos, sin, _ = rotation_table(rope, 128, torch.tensor([1]), CPU)
    torch.testing.assert_close(torch.atan2(sin, cos).flatten(), expected, rtol=1e-6, atol=0)
