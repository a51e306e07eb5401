"""The masks are fixed by their coordinates, so none of these statistics can flake. The bounds are 5 sigma."""

import pytest
import torch

from meshwright.ops.dropout import Dropout, drop, token_keys

SAMPLES, POSITIONS, CHANNELS = torch.arange(8), torch.arange(256), 256


def dropped(probability=0.5, seed=0, step=1, site="layers.0.mlp", samples=SAMPLES, positions=POSITIONS):
    """Ones after dropout, [samples, positions, channels]."""
    keys = token_keys(seed, step, site, samples[:, None], positions)
    return drop(torch.ones(keys.numel(), CHANNELS), Dropout(probability, keys.flatten())).view(*keys.shape, CHANNELS)


def assert_independent(first, second):
    assert abs((first == second).double().mean() - 0.5) < 5 * 0.5 / first.numel() ** 0.5


@pytest.mark.parametrize("probability", [0.01, 0.1, 0.5, 0.9])
def test_rate_and_scale(probability):
    result = dropped(probability)
    assert result.unique().tolist() == pytest.approx([0, 1 / (1 - probability)])
    for dims in [(0, 1, 2), (0, 1), (0, 2), (1, 2)]:
        rates = (result == 0).double().mean(dims)
        sigma = (probability * (1 - probability) * rates.numel() / result.numel()) ** 0.5
        assert (rates - probability).abs().max() < 5 * sigma


@pytest.mark.parametrize(
    "change", [{"seed": 1}, {"step": 2}, {"site": "layers.1.mlp"}, {"seed": 1, "step": 0}], ids=str
)
def test_each_seed_step_and_site_has_its_own_mask(change):
    assert_independent(dropped(), dropped(**change))


@pytest.mark.parametrize("dim", range(3), ids=["samples", "positions", "channels"])
@pytest.mark.parametrize("distance", [1, 2, 4])
def test_neighbours_are_independent(dim, distance):
    result = dropped().movedim(dim, 0)
    assert_independent(result[distance:], result[:-distance])


def test_no_two_tokens_share_a_mask():
    masks = dropped().flatten(0, 1)
    assert len(masks.unique(dim=0)) == len(masks)


def test_a_token_has_the_same_mask_on_whichever_rank_holds_it():
    samples, positions = torch.tensor([5, 6]), torch.tensor([3, 4, 251, 252])
    assert torch.equal(dropped(samples=samples, positions=positions), dropped()[samples][:, positions])
