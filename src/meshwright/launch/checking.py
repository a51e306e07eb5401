"""`check`: the first steps of a run and one save, in a folder that is gone afterwards."""

import functools
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from meshwright.errors import InputError
from meshwright.launch.ranks import Ranks
from meshwright.launch.training import agreed_job, run_loop
from meshwright.spec.settings import RunConfig
from meshwright.trainer.run_folder import RunFolder
from meshwright.trainer.watching import STEPS_TO_VERDICT


def check_on(ranks: Ranks, config: RunConfig) -> list[dict[str, Any]]:
    """On the leader, the events of the trial."""
    job = agreed_job(config, ranks)
    # On the run's own storage, which is what the save is to try, and which all nodes share.
    parent = next(folder for folder in job.run_dir.parents if folder.is_dir())
    folder = RunFolder(parent / f".{job.run_dir.name}.check")
    trial = job.config.replace(
        run={"dir": folder.path, "profile_steps": ()},
        train={"steps": max(job.config.train.steps, STEPS_TO_VERDICT + 1)},
        checkpoint={"every": STEPS_TO_VERDICT, "mtbf": None, "cost": None},
    )
    if not ranks.is_leader:
        ranks.decide(lambda: True)
        ranks.run(functools.partial(run_loop, replace(job, config=trial), stop_after=STEPS_TO_VERDICT))
        return []
    with folder.claimed():
        try:
            ranks.decide(lambda: _clear(folder.path))
            ranks.run(functools.partial(run_loop, replace(job, config=trial), stop_after=STEPS_TO_VERDICT))
            return list(folder.events.records())
        finally:
            shutil.rmtree(folder.path, ignore_errors=True)


def _clear(folder: Path) -> bool:
    """Of what a check that was killed has left."""
    try:
        for entry in folder.glob("[!.]*"):
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
    except OSError as error:
        raise InputError(f"Cannot clear {folder}: {error.strerror}. Remove it.") from error
    return True
