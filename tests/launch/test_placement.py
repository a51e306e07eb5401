"""Ranks on two hosts, in an order that a launcher should not have chosen."""

import pytest

from meshwright.cluster.file import load_cluster
from tests.support.attempts import events
from tests.support.hosts import on_hosts
from tests.support.program import MESHWRIGHT, Program, read_lines, run, save_tokens, srun_tasks


@pytest.fixture
def words(tmp_path):
    data = save_tokens(tmp_path / "tokens.npy", 40_000)
    sizes = ["data.seq_len=256", "train.global_batch=16", "checkpoint.every=1"]
    return ["train", "model.source=tiny", f"data.train={data}", *sizes, f"run.dir={tmp_path / 'run'}"]


@pytest.mark.slow
def test_tensor_groups_land_inside_a_host_and_a_forced_bad_order_is_named_before_step_1(tmp_path, words):
    words += ["layout.tp=2", "layout.dp=2"]
    on_hosts(tmp_path, "abab", *words, "train.steps=1")
    assert [(tmp_path / str(rank)).read_text() for rank in range(4)] == ["a [0, 1]"] * 2 + ["b [2, 3]"] * 2
    assert events(tmp_path / "run", "placement") == []

    # The next attempt finds the ranks elsewhere.
    stderr = on_hosts(tmp_path, "baab", *words, "train.steps=2", "layout.order=dp,tp,cp,pp")[0].stderr
    maps = [e["launcher_ranks"] for e in read_lines(tmp_path / "run/events.jsonl") if e["kind"] == "rank_map"]
    assert maps == [[0, 2, 1, 3], [0, 3, 1, 2]]
    (warning,) = events(tmp_path / "run", "placement")
    assert "tensor (tp) group of ranks 0, 2 crosses the network link" in warning
    assert "times as long as with layout.order=tp,cp,pp,dp" in warning
    assert stderr.index(warning) < stderr.index("step 2/2")


@pytest.mark.slow
def test_the_probe_finds_both_tiers_and_its_file_plans_a_run_that_resumes_on_fewer_ranks(tmp_path, words):
    on_hosts(tmp_path, "abab", "probe", "--out", tmp_path / "cluster.toml")
    cluster = load_cluster(str(tmp_path / "cluster.toml"))
    assert (cluster.devices, [(tier.name, tier.size) for tier in cluster.tiers]) == (
        4,
        [("node", 2), ("network", None)],
    )
    assert "must be a new file" in run(*MESHWRIGHT, "probe", "--out", tmp_path / "cluster.toml", status=2).stderr
    words += [f"run.cluster={tmp_path / 'cluster.toml'}", "data.seq_len=16"]
    run(*MESHWRIGHT, *words, "train.steps=1", "--nproc=4")
    run(*MESHWRIGHT, *words, "train.steps=2", "--nproc=3")
    first, second = events(tmp_path / "run", "layout")
    assert (first[:15], second[:15]) == ("Layout on 4 cpu", "Layout on 3 cpu")
    assert "Planned for the cluster probed: tp, cp, pp, dp" in second


def test_nodes_with_different_data_are_refused(tmp_path, words):
    other = f"data.train={save_tokens(tmp_path / 'other.npy', 50_000)}"
    first, second = srun_tasks(2)
    with (
        Program(*MESHWRIGHT, *words, env=first) as one,
        Program(*MESHWRIGHT, *words, other, env=second | {"SLURM_LOCALID": "0"}) as two,
    ):
        assert "differs from another rank in the data" in one.finish(None).stderr + two.finish(None).stderr
    assert not (tmp_path / "run/metrics.jsonl").exists()
