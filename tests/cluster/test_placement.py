from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshwright import InputError
from meshwright.cluster.nominal import Hardware, nominal_cluster
from meshwright.cluster.placement import Location, as_occupied, nearest_first
from meshwright.cluster.presets import CLUSTERS
from meshwright.spec.layout import Layout

H100 = Hardware("cuda", "NVIDIA H100 80GB HBM3", 80 * 2**30, has_nvlink=True)


def machines(leaves, nodes, islands, gpus):
    return [
        Location(("spine", f"leaf{leaf}"), f"node{leaf}-{node}", island)
        for leaf in range(leaves)
        for node in range(nodes)
        for island in range(islands)
        for _ in range(gpus)
    ]


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.tuples(*[st.integers(1, 3)] * 4), st.randoms(use_true_random=False))
def test_any_launch_order_puts_each_axis_on_its_own_tier(sizes, random):
    locations = machines(*sizes)
    assert nearest_first(locations) == list(range(len(locations)))
    random.shuffle(locations)
    order = nearest_first(locations)
    assert (order[0], sorted(order)) == (0, list(range(len(locations))))
    layout = Layout(*reversed(sizes))
    for axes, depth in ((["tp"], 4), (["tp", "cp"], 3), (["tp", "cp", "pp"], 2)):
        assert all(len({locations[order[rank]].path[:depth] for rank in group}) == 1 for group in layout.groups(axes))


def shape(cluster):
    return [(tier.name, tier.size) for tier in cluster.tiers]


def test_a_nominal_cluster_has_the_tiers_that_the_job_really_spans():
    assert shape(nominal_cluster(H100, machines(1, 1, 1, 8))) == [("nvlink", None)]
    assert shape(nominal_cluster(H100, machines(1, 1, 4, 2))) == [("nvlink", 2), ("pcie", None)]
    assert shape(nominal_cluster(H100, machines(2, 3, 1, 8))) == [("nvlink", 8), ("switch 2", 24), ("switch 1", None)]
    uneven = [Location((), node, 0) for node in "aaaaaabbbb"]
    assert shape(nominal_cluster(H100, uneven)) == [("nvlink", 2), ("network", None)]
    assert nominal_cluster(H100, uneven).device.peak_flops == 989e12


def test_a_described_cluster_shrinks_to_what_the_job_holds_of_it():
    dgx, rack = CLUSTERS["dgx-h100"], CLUSTERS["gb200-nvl72"]
    assert as_occupied(dgx, machines(1, 4, 1, 4)).tiers[0].size == 4
    assert as_occupied(dgx, machines(1, 4, 1, 1)).tiers[0].size is None
    assert as_occupied(rack, machines(2, 18, 1, 4)) == rack
    nvlink, network = dgx.tiers[0], dgx.tiers[-1]
    tree = replace(dgx, tiers=(nvlink, replace(network, name="leaf", size=32), replace(network, name="spine")))
    assert shape(as_occupied(tree, machines(4, 1, 1, 8))) == [("nvlink", 8), ("spine", None)]
    assert shape(as_occupied(tree, machines(2, 2, 1, 8))) == [("nvlink", 8), ("leaf", 16), ("spine", None)]
    with pytest.raises(InputError, match="describes one node"):
        as_occupied(replace(dgx, tiers=(replace(nvlink, size=None),), devices=8), machines(1, 2, 1, 4))
