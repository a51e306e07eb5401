import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from meshwright.models.llama.spec import EMBEDDING, Llama
from meshwright.spec.params import Box, whole_box

# The embedding spans several tiles each way, and ends inside one.
MODEL = Llama(2, 1100, 2, 1, 64, 128, 150, qkv_bias=True, qk_norm=True, init_std=0.05)


def draw(seed):
    weights = MODEL.random_weights(seed)
    return {name: weights(name, whole_box(shape)) for name, shape in MODEL.shapes.items()}


@pytest.fixture(scope="module")
def whole():
    return draw(0)


def spans(size):
    return st.lists(st.integers(0, size), min_size=2, max_size=2, unique=True).map(lambda ends: range(*sorted(ends)))


@settings(derandomize=True, deadline=None, database=None, max_examples=50)
@given(box=st.builds(Box, spans(MODEL.vocab), spans(MODEL.hidden)))
def test_any_box_equals_the_same_box_of_the_whole(whole, box):
    expected = whole[EMBEDDING][box.rows.start : box.rows.stop, box.columns.start : box.columns.stop]
    assert torch.equal(MODEL.random_weights(0)(EMBEDDING, box), expected)


def test_no_run_of_values_recurs_in_another_tile_layer_or_seed(whole):
    matrices = [t for tensors in (whole, draw(1), draw(2**32)) for t in tensors.values() if t.shape[1] > 1]
    # Each pair of neighbours is one 64-bit number, which chance alone would hardly repeat.
    pairs = torch.cat([matrix[::8].flatten().view(torch.int64) for matrix in matrices])
    assert len(pairs.unique()) == len(pairs)


def test_matrices_are_normal_norms_are_one_and_biases_are_zero(whole):
    for name, tensor in whole.items():
        if name.endswith("norm.weight"):
            assert (tensor == 1).all(), name
        elif name.endswith(".bias"):
            assert (tensor == 0).all(), name
        else:
            moments = [((tensor / MODEL.init_std) ** power).mean().item() for power in (1, 2, 4)]
            assert moments == pytest.approx([0, 1, 3], abs=0.02, rel=0.04), name


def test_torchs_own_generator_is_neither_read_nor_moved(whole):
    with torch.random.fork_rng(devices=[]):
        state = torch.manual_seed(123).get_state()
        assert torch.equal(draw(0)[EMBEDDING], whole[EMBEDDING])
        assert torch.equal(torch.get_rng_state(), state)
