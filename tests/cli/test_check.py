"""`meshwright check` passes a sound layout, names the cause of a shortfall, and leaves nothing behind."""

import pytest

from tests.support.hosts import on_hosts
from tests.support.program import MESHWRIGHT, run, save_tokens


@pytest.fixture
def words(tmp_path):
    data = save_tokens(tmp_path / "tokens.npy", 20_000)
    (tmp_path / "runs").mkdir()
    yield ["check", "model.source=tiny", f"data.train={data}", "data.seq_len=32", f"run.dir={tmp_path}/runs/a/b"]
    assert list((tmp_path / "runs").iterdir()) == []


def test_a_sound_layout_passes_with_the_step_split_up(words):
    text = run(*MESHWRIGHT, *words, "layout.tp=2", "layout.dp=2", "train.steps=3").stdout
    for expected in ("compute", "tensor traffic", "data-parallel traffic", "waiting for data", "optimizer", "Saved"):
        assert expected in text
    assert "PASSED: MFU is" in text
    assert "MFU is not judged" in text


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("layout.recompute=full", "layout.recompute=full buys nothing"),
        ("layout.pp=4 layout.micro_batch=4", "with 2 micro-batch(es) for 4 ranks"),
    ],
)
def test_a_wasteful_layout_fails_with_its_cause(words, settings, cause):
    assert cause in run(*MESHWRIGHT, *words, *settings.split(), status=3).stdout.partition("FAILED")[2]


@pytest.mark.slow
def test_tensor_groups_across_nodes_fail(tmp_path, words):
    layout = ["layout.tp=2", "layout.dp=2", "layout.order=dp,tp,cp,pp", "data.seq_len=128"]
    leader = on_hosts(tmp_path, "aabb", *words, *layout, status=None)[0]
    assert leader.process.returncode == 3
    assert "tensor (tp) group of ranks 0, 2 crosses the network" in leader.stdout.partition("FAILED")[2]


def test_a_folder_that_train_would_refuse_is_refused(tmp_path, words):
    assert "is not a run's folder" in run(*MESHWRIGHT, *words, f"run.dir={tmp_path}", status=2).stderr
