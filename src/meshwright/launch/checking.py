"""`check`: the first steps of a run and one save, in a folder that is gone afterwards."""

import functools
import shutil
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from meshwright.dashboards.choice import check_sinks
from meshwright.errors import InputError
from meshwright.launch.ranks import Ranks
from meshwright.launch.training import agreed_job, run_loop
from meshwright.spec.settings import RunConfig
from meshwright.trainer.job import run_dir_of
from meshwright.trainer.run_folder import TRIAL_FOLDER, RunFolder
from meshwright.trainer.watching import STEPS_TO_VERDICT


def check_on(ranks: Ranks, config: RunConfig) -> list[dict[str, Any]]:
    """On the leader, the events of the trial."""
    if ranks.is_leader:
        RunFolder(run_dir_of(config)).check_usable()
        check_sinks(config.run)
    job = agreed_job(config, ranks)
    # On the run's own storage, which is what the save is to try, and which all nodes share.
    home = next(folder for folder in (job.run_dir, *job.run_dir.parents) if folder.is_dir())
    folder = RunFolder(home / (TRIAL_FOLDER if home == job.run_dir else f"{TRIAL_FOLDER}-{job.run_dir.name}"))
    trial = job.config.replace(
        run={"dir": folder.path, "profile_steps": (), "tensorboard": False, "wandb": None},
        train={"steps": max(job.config.train.steps, STEPS_TO_VERDICT + 1)},
        checkpoint={"every": STEPS_TO_VERDICT, "mtbf": None, "cost": None},
    )
    with ExitStack() as stack:
        if ranks.is_leader:
            claim = stack.enter_context(ExitStack())
            claim.enter_context(folder.claimed())
            # Only a folder that was ours goes, and after its lock is closed: NFS keeps an open file's folder alive.
            stack.callback(shutil.rmtree, folder.path, ignore_errors=True)
            stack.callback(claim.close)
        ranks.decide(lambda: _clear(folder.path))
        ranks.run(functools.partial(run_loop, replace(job, config=trial, validation=None), stop_after=STEPS_TO_VERDICT))
        return list(folder.events.records()) if ranks.is_leader else []


def _clear(folder: Path) -> bool:
    """Of what a check that was killed has left."""
    try:
        for entry in folder.glob("[!.]*"):
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
    except OSError as error:
        raise InputError(f"Cannot clear {folder}: {error.strerror}. Remove it.") from error
    return True
