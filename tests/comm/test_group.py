import pytest
import torch

from meshwright.comm.mesh import build_mesh
from meshwright.models.families import parse_config
from meshwright.models.presets import PRESETS
from meshwright.spec.layout import Layout

TINY = parse_config(PRESETS["tiny"], "tiny")


def _exchange(device):
    group = build_mesh(Layout(dp=3), TINY, device).data
    own = torch.arange(6.0) + 10 * group.index
    in_place = [own * scale for scale in range(5)]
    # More than may be staged at once, and waited for out of order.
    scatters = [group.reduce_scatter(whole, "test", whole.chunk(3)[group.index]) for whole in in_place]
    return {
        "scattered": [pending.wait().tolist() for pending in reversed(scatters)],
        "gathered": group.all_gather(own[:1], "test").wait().tolist(),
        "shifted": group.shift(own, "test").wait()[0].item(),
        "summed": group.all_reduce(own, "test").wait().tolist(),
    }


def test_collectives_give_what_arithmetic_says(pool):
    total = [30 + 3 * i for i in range(6)]
    for rank, result in enumerate(pool.run(3, _exchange)):
        assert result == {
            "scattered": [[scale * x for x in total[2 * rank : 2 * rank + 2]] for scale in (4, 3, 2, 1, 0)],
            "gathered": [0, 10, 20],
            "shifted": 10 * ((rank - 1) % 3),
            "summed": total,
        }


def _reduce_a_strided_view(device):
    with pytest.raises(ValueError, match="strided") as refusal:
        build_mesh(Layout(dp=2), TINY, device).data.all_reduce(torch.ones(4, 4)[:, 0], "test")
    return str(refusal.value)


def test_a_strided_view_is_refused(pool):
    assert all("all_reduce of test over data" in message for message in pool.run(2, _reduce_a_strided_view))
