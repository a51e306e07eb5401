import gc
import json
from contextlib import contextmanager
from unittest.mock import patch

import torch.distributed as dist

from meshwright.trainer.step import Trainer
from tests.support.attempts import Run
from tests.support.program import save_tokens


class NoteCollections:
    """Each rank makes another amount of garbage, and notes the steps at which it was collected."""

    def __init__(self, folder):
        self.folder = folder

    @contextmanager
    def __call__(self):
        step, steps, collected = Trainer.step, [], []

        def wasteful(trainer, batch):
            steps.append(batch.step)
            for _ in range(1000 * dist.get_rank()):
                cycle = []
                cycle.append(cycle)
            return step(trainer, batch)

        def note(phase, _):
            if phase == "start" and 0 < len(steps) < 52:
                collected.append(steps[-1])

        gc.callbacks.append(note)
        with patch.object(Trainer, "step", wasteful):
            yield
        gc.callbacks.remove(note)
        (self.folder / f"{dist.get_rank()}.json").write_text(json.dumps(collected))


def test_every_rank_collects_garbage_at_the_same_steps(pool, model_folder, tmp_path):
    model, data = model_folder("llama", num_hidden_layers=2), save_tokens(tmp_path / "tokens.npy", 4000)
    settings = [f"model.source={model}", f"data.train={data}", "data.seq_len=8", "train.steps=52", "layout.dp=2"]
    Run(pool, tmp_path / "run", *settings).attempt(plant=NoteCollections(tmp_path))
    assert [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)] == [[50], [50]]
