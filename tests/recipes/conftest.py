import pytest

from tests.support.attempts import Run
from tests.support.program import save_tokens


@pytest.fixture
def new_run(pool, model_folder, tmp_path):
    """On 100 samples of 8 tokens."""
    data = save_tokens(tmp_path / "tokens.npy", 100 * 8 + 1)
    usual = [f"model.source={model_folder('qwen3', num_hidden_layers=2)}", "model.init=random", f"data.train={data}"]
    usual += ["data.seq_len=8", "checkpoint.every=4", "layout.micro_batch=1"]
    return lambda words="", name="run": Run(pool, tmp_path / name, *usual, *words.split())
