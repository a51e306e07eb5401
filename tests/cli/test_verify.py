import pytest

from tests.support.program import MESHWRIGHT, free_port, planted, run, save_tokens, torchrun

NO_SUM_OVER_COPIES = "type(trainer.parameters.buckets[0]).sum_over_replica_group = lambda bucket: None"


@pytest.fixture
def words(tmp_path):
    data = f"data.train={save_tokens(tmp_path / 'tokens.npy', 1000)}"
    return ["verify", "model.source=tiny", data, "data.seq_len=16", "layout.tp=2", f"run.dir={tmp_path / 'run'}"]


@pytest.mark.slow
def test_under_torchrun_a_healthy_layout_is_reported_once_and_nothing_is_written(tmp_path, words):
    done = run(*torchrun(free_port(), 1, 0, 2), "-m", "meshwright", *words)
    assert done.stdout.count("OK: the loss, the gradient norm and all 39 gradients agree") == 1
    assert done.stderr.count("Comparing the gradients") == 1
    assert "Comparing" not in done.stdout
    assert not (tmp_path / "run").exists()


def test_a_missing_sum_exits_3_and_names_the_tensor_and_the_cause(tmp_path, words):
    done = run(*MESHWRIGHT, *words, env=planted(tmp_path, NO_SUM_OVER_COPIES), status=3)
    assert "DIFFERENT: 9 of 39 gradients. The first in backward order is model.norm.weight." in done.stdout
    assert "Likeliest cause: a missing gradient sum over tp." in done.stdout
    assert "Traceback" not in done.stderr


def test_bad_input_exits_2(words):
    done = run(*MESHWRIGHT, *words, "layout.tpp=2", status=2)
    assert "layout.tpp" in done.stderr
    assert done.stdout == ""
