"""What the planner makes of hybrid sharding, chunks, fp8 and the other settings that exist for speed."""

import pytest

from meshwright import InputError, RunConfig, plan
from meshwright.cluster.presets import CLUSTERS
from meshwright.planner.links import route, zero_routes
from meshwright.spec.layout import Layout

H100 = CLUSTERS["dgx-h100"]


def planned(words, devices, cluster="dgx-h100", model="llama3-8b"):
    usual = (f"model.source={model}", "data.seq_len=2048", f"train.global_batch={4 * devices}")
    return plan(RunConfig.load(None, *usual, *words.split()), cluster, devices=devices)


def best(words, devices, **keys):
    return planned(words, devices, **keys).layouts[0]


@pytest.mark.parametrize(
    ("layout", "near", "far"),
    [
        (Layout(dp=64, zero_group=8), Layout(dp=8), Layout(tp=8, dp=8)),
        (Layout(tp=2, cp=2, dp=16, zero_group=4), Layout(dp=4), Layout(tp=8, dp=8)),
        (Layout(cp=4, pp=2, dp=8, zero_group=4), Layout(dp=4), Layout(tp=8, dp=8)),
    ],
    ids=str,
)
def test_a_group_within_a_node_has_its_links_and_the_replicas_have_the_network(layout, near, far):
    assert zero_routes(H100, layout) == (route(H100, near, ["dp"]), route(H100, far, ["dp"]))


def test_the_search_keeps_zero_inside_a_node_where_the_network_would_set_the_pace():
    only_data = "layout.tp=1 layout.cp=1 layout.pp=1 layout.micro_batch=1 layout.recompute=none data.seq_len=8192"
    chosen = best(only_data, 1024)
    assert (chosen.zero_group, chosen.fits) == (8, True)
    whole = best(f"{only_data} layout.zero={chosen.zero}", 1024)
    assert whole.zero_group is None
    assert whole.step_time_s > chosen.step_time_s
    assert whole.peak_memory_bytes < chosen.peak_memory_bytes


def test_chunks_hide_tensor_traffic_until_launches_take_over():
    layout = "layout.tp=8 layout.dp=4 layout.micro_batch=1 data.seq_len=8192"
    whole, chunked, shredded = (best(f"{layout} layout.tp_chunks={n}", 32, model="llama3-70b") for n in (1, 2, 64))
    assert chunked.time_s["tp"] < whole.time_s["tp"]
    assert chunked.axes["tp"].bytes == whole.axes["tp"].bytes
    assert shredded.step_time_s > whole.step_time_s


@pytest.mark.parametrize(
    ("setting", "part", "model"),
    [
        ("train.precision=fp8", "compute", "llama3-8b"),
        ("train.one_pass_update=true", "optimizer", "llama3-8b"),
        ("train.cuda_graphs=true", "compute", "tiny"),
    ],
)
def test_each_setting_shortens_its_own_part_of_the_step(setting, part, model):
    layout = "layout.dp=8 layout.zero=1 layout.micro_batch=1 layout.recompute=none data.seq_len=8192"
    layout += " train.one_pass_update=false"
    assert best(f"{layout} {setting}", 8, model=model).time_s[part] < 0.95 * best(layout, 8, model=model).time_s[part]


def test_graphs_get_only_layouts_that_they_can_run():
    layouts = planned("train.cuda_graphs=true", 8).layouts
    assert {(each.dp, each.zero <= 1) for each in layouts} == {(8, True)}
    assert best("train.cuda_graphs=true", 2).warnings[0].count("It would fit with train.cuda_graphs=false or on") == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train.precision=fp8", "A100-SXM4-80GB has no fp8"),
        ("layout.zero=0 layout.zero_group=2", "zero=0 shards nothing"),
        ("layout.zero_group=3", "zero_group=3 must divide dp x cp, which is 8. Use zero_group=2 or zero_group=4"),
        ("layout.dp=8 layout.zero=3 layout.zero_group=1", "would shard nothing.*Use zero=0, or zero_group=8"),
        ("layout.tp_chunks=2 layout.zero_group=8", "must divide dp x cp, which is 4. Use zero_group=4"),
        ("layout.tp=1 layout.tp_chunks=2", "tp=1 has none"),
        ("train.cuda_graphs=true layout.tp=2 model.dropout=0.1", "cannot work with layout.tp=2, model.dropout=0.1"),
    ],
)
def test_what_cannot_work_is_refused(words, message):
    with pytest.raises(InputError, match=message):
        planned(words, 8, cluster="dgx-a100")
