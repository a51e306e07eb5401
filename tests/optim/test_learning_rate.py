from itertools import product

import pytest

from meshwright.config.settings import OptimizerSettings
from meshwright.optim.learning_rate import learning_rate


def curve(steps, **keys):
    settings = OptimizerSettings(lr=2.0, **keys)
    return [learning_rate(settings, step, steps) / 2 for step in range(1, steps + 1)]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"schedule": "constant"}, [1, 1, 1]),
        ({"schedule": "constant", "warmup_steps": 4}, [0.25, 0.5, 0.75, 1, 1]),
        ({"schedule": "cosine"}, [1, 0.55, 0.1]),
        ({"schedule": "cosine", "warmup_steps": 2, "final_lr_fraction": 0}, [0.5, 1, 0.75, 0.25, 0]),
        ({"schedule": "wsd"}, [1] * 8 + [0.55, 0.1]),
        ({"schedule": "wsd", "warmup_steps": 2, "decay_steps": 3}, [0.5, 1, 1, 0.7, 0.4, 0.1]),
        ({"schedule": "wsd", "warmup_steps": 2, "decay_steps": 99}, [0.5, 1, 0.55, 0.1]),
    ],
)
def test_known_curves(keys, expected):
    assert curve(len(expected), **keys) == pytest.approx(expected)


@pytest.mark.parametrize("schedule", ["constant", "cosine", "wsd"])
def test_every_curve_rises_then_falls_and_wastes_no_step(schedule):
    for steps, warmup in product(range(1, 9), range(10)):
        rates = curve(steps, schedule=schedule, warmup_steps=warmup)
        top = rates.index(max(rates))
        assert rates == sorted(rates[:top]) + sorted(rates[top:], reverse=True)
        assert min(rates) > 0
        assert max(rates) == (1 if warmup <= steps else steps / warmup)
