"""Rank 0 puts the run's folder in order before an attempt's first step."""

import json
import shutil
from dataclasses import asdict, replace

from meshwright.planner.result import make_plan
from meshwright.storage import replace_file, sync
from meshwright.trainer.announcements import announce_changes, announce_job, announce_return
from meshwright.trainer.job import Job
from meshwright.trainer.resume import Start
from meshwright.trainer.run_folder import RunFolder

_LIFE_EVENTS = ("start", "stop", "finish")


def open_attempt(job: Job, folder: RunFolder, start: Start) -> None:
    folder.events.cut()
    previous = [
        event for event in folder.events.records() if event["kind"] in _LIFE_EVENTS or event.get("ended_attempt")
    ]
    steps_logged = max((line["step"] for line in folder.metrics.records()), default=0)
    for step, damage in start.damaged.items():
        aside = folder.shelf.set_aside(step)
        message = f"{damage} This damaged checkpoint is now {aside.name}, and the one of step {start.step} is used."
        folder.log_event("checkpoint_damaged", "warning", message)
    folder.shelf.clear_scratch()
    folder.metrics.cut(start.step)
    # With no step left to train, the settings that made the model stay on record.
    if start.step < job.config.train.steps or not folder.settings.exists():
        replace_file(folder.settings, job.config.to_toml().encode())
    _keep_tokenizer(job, folder)
    _keep_plan(job, folder)
    if previous:
        announce_return(folder, previous[-1], start.step, max(0, steps_logged - start.step))
    announce_job(job, folder, start)
    announce_changes(job, folder, start)


def _keep_tokenizer(job: Job, folder: RunFolder) -> None:
    """An export then needs nothing from outside the run's folder."""
    if job.tokenizer and not (kept := folder.tokenizer(job.tokenizer.fingerprint)).exists():
        partial = kept.with_name(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        job.tokenizer.save(partial)
        for path in partial.rglob("*"):
            sync(path)
        partial.rename(kept)


def _keep_plan(job: Job, folder: RunFolder) -> None:
    """For the report, which then needs neither the model nor the cluster."""
    config, request = job.config, replace(job.request, fixed=job.config.layout)
    tokens = config.train.steps * request.workload.tokens_per_step
    plan = make_plan(request, config.model.source or "", config.checkpoint, tokens)
    replace_file(folder.path / "plan.json", json.dumps({"version": 1, **asdict(plan)}).encode())
