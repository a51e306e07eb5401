"""`train`, `check` and `verify` from the launcher's side: resolve the job, claim its folder, and run it."""

import functools
import shutil
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from meshwright.config.settings import RunConfig
from meshwright.errors import InputError
from meshwright.launch.failure import DEFAULT_MAX_RESTARTS, Failure, RestartPolicy
from meshwright.launch.ranks import Ranks
from meshwright.notices import tell
from meshwright.ops.device import make_deterministic
from meshwright.runlog.dashboards.sink import check_sinks
from meshwright.runlog.folder import TRIAL_FOLDER, RunFolder
from meshwright.trainer.callback import RankContext
from meshwright.trainer.compatibility import has_work_left
from meshwright.trainer.job import Job, resolve_job, run_dir_of
from meshwright.trainer.loop import Loop
from meshwright.trainer.user_callbacks import find_callbacks
from meshwright.trainer.verification import Verification
from meshwright.trainer.verification_scope import Scope, choose_scope
from meshwright.trainer.verification_verdict import Verdict
from meshwright.trainer.watching import STEPS_TO_VERDICT


def agreed_job(config: RunConfig, ranks: Ranks) -> Job:
    job = resolve_job(config, ranks.cluster, ranks.count, ranks.launcher_ranks, ranks.decide)
    streams = [(stream.fingerprint, stream.proportions) for stream in (job.samples, job.validation) if stream]
    ranks.agree_on("the data", repr((streams, job.end_id, job.config.data.document_mask)))
    ranks.agree_on("the model", repr(job.source.spec))
    ranks.agree_on("run.callbacks", repr(config.run.callbacks))
    ranks.agree_on("the settings for compiling", repr((config.train.compile, config.train.one_pass_update)))
    shared = {"model": {"dropout", "init"}, "data": {"seq_len"}, "train": True, "optimizer": True, "layout": True}
    ranks.agree_on("the settings", job.config.model_dump_json(include=shared | {"checkpoint": True}))  # type: ignore[arg-type]
    return job


def train_on(ranks: Ranks, config: RunConfig) -> RunFolder:
    folder = RunFolder(run_dir_of(config))
    if ranks.is_leader:
        folder.check_usable()
        check_sinks(config.run)
        find_callbacks(config.run)
    job = agreed_job(config, ranks)

    def record(failure: Failure) -> None:
        if failure.kind != "bad input":
            details = {"ended_attempt": True, "would_recur": failure.would_recur}
            folder.log_event(failure.event_kind, "error", failure.message, show=False, **details)

    with ExitStack() as stack:
        if ranks.is_leader:
            stack.enter_context(folder.claimed())
        if ranks.decide(lambda: has_work_left(job, folder)):
            limit = DEFAULT_MAX_RESTARTS if config.run.max_restarts is None else config.run.max_restarts
            policy = RestartPolicy(limit, lambda: max(folder.checkpoints.steps(), default=0))
            ranks.run(functools.partial(run_loop, job), record, policy.refusal)
    return folder


def run_loop(job: Job, context: RankContext, stop_after: int | None = None) -> None:
    if job.config.train.deterministic:
        make_deterministic(context.device.type)
    Loop(job, context).run(stop_after)


def check_on(ranks: Ranks, config: RunConfig) -> list[dict[str, Any]]:
    """On the leader, the events of the trial."""
    if ranks.is_leader:
        RunFolder(run_dir_of(config)).check_usable()
        check_sinks(config.run)
        find_callbacks(config.run)
    job = agreed_job(config, ranks)
    # On the run's own storage, which is what the save is to try, and which all nodes share.
    home = next(folder for folder in (job.run_dir, *job.run_dir.parents) if folder.is_dir())
    folder = RunFolder(home / (TRIAL_FOLDER if home == job.run_dir else f"{TRIAL_FOLDER}-{job.run_dir.name}"))
    trial = job.config.replace(
        run={"dir": folder.path, "profile_steps": (), "tensorboard": False, "wandb": None, "callbacks": ()},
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


def verify_on(ranks: Ranks, config: RunConfig) -> tuple[Job, Scope, Verdict | None]:
    """The leader has the verdict."""
    job = agreed_job(config, ranks)
    scope = choose_scope(job.request, job.layout)
    ranks.agree_on("the part of the job that fits one device", repr(scope))
    if ranks.is_leader and ranks.count == 1:
        tell("warning: one rank splits nothing. Set layout.tp, .cp, .pp or .dp, or give --nproc.")
    text = ranks.run(partial(_verify, job, scope))
    return job, scope, Verdict.from_json(text) if ranks.is_leader else None


def _verify(job: Job, scope: Scope, context: RankContext) -> str | None:
    if job.config.train.deterministic:
        make_deterministic(context.device.type)
    verdict = Verification(job, scope, context).run()
    return verdict.to_json() if verdict else None
