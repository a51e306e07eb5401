import pytest

from tests.support.program import save_tokens


@pytest.fixture
def words(tmp_path):
    data = save_tokens(tmp_path / "tokens.npy", 4000)
    return ["train", "model.source=tiny", f"data.train={data}", "data.seq_len=16", f"run.dir={tmp_path / 'run'}"]
