"""Weights & Biases: one run for all attempts. It cannot take a step back, so a redone step keeps its first figures."""

import os
from collections.abc import Mapping

import wandb

from meshwright.config.toml_file import read_toml
from meshwright.runlog.dashboards.sink import Bookmark, workspace
from meshwright.storage.files import Place


class WandbSink:
    def __init__(self, run_dir: Place, bookmark: Bookmark) -> None:
        settings = read_toml(run_dir / "run.toml")
        entity, _, project = settings["run"]["wandb"].rpartition("/")
        self._run = run = wandb.init(
            entity=entity or None,
            project=project,
            id=os.environ.get("WANDB_RUN_ID", bookmark.run_id),
            name=os.environ.get("WANDB_NAME", run_dir.name),
            dir=workspace(run_dir),
            config=settings,
            resume="allow",
            # This process has neither the job's output nor its code.
            settings=wandb.Settings(console="off", save_code=False),
        )
        self.keeps_steps = not run.disabled
        if run.offline:
            self.last_step = bookmark.step
            self.whereabouts = (
                f"Weights & Biases is offline. `wandb sync {workspace(run_dir)}/wandb/offline-run-*` uploads the run."
            )
        elif run.disabled:
            self.last_step, self.whereabouts = bookmark.step, "Weights & Biases is disabled, and logs nothing."
        else:
            # The server knows best: what was handed over before a kill may never have left.
            self.last_step, self.whereabouts = max(0, run.step - 1), f"The run is at {run.url}"

    def write(self, step: int, figures: Mapping[str, float]) -> None:
        self._run.log(dict(figures), step=step, commit=True)

    def flush(self) -> None:
        """The library sends in its own time."""

    def close(self, attempt_failed: bool) -> None:
        self._run.finish(exit_code=int(attempt_failed))
