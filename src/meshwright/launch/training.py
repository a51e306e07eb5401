"""`train`, `check` and `verify` from the launcher's side: resolve the job, claim its folder, and run it."""

import os
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist

from meshwright.config.settings import RunConfig
from meshwright.errors import InputError, MeshwrightError, StorageFault
from meshwright.launch.failure import Failure
from meshwright.launch.ranks import Ranks
from meshwright.launch.seat import idle_nodes_warning
from meshwright.notices import tell
from meshwright.ops.device import make_deterministic
from meshwright.planner.warnings import Caution
from meshwright.retries import retried, storage_trouble_goes_to
from meshwright.runlog.dashboards.sink import check_sinks
from meshwright.runlog.events import last_word
from meshwright.runlog.folder import TRIAL_FOLDER, RunFolder
from meshwright.storage.files import Place, place, remove_tree
from meshwright.trainer.admission import admit
from meshwright.trainer.callback import RankContext
from meshwright.trainer.compatibility import check_checkpoint
from meshwright.trainer.job import Job, resolve_job, run_dir_of
from meshwright.trainer.loop import Loop
from meshwright.trainer.memory_tier import uses_memory_tier
from meshwright.trainer.past import Saved, begin_branch, find_past
from meshwright.trainer.user_callbacks import find_callbacks
from meshwright.trainer.verification import Verification
from meshwright.trainer.verification_scope import Scope, choose_scope
from meshwright.trainer.verification_verdict import Verdict
from meshwright.trainer.watching import STEPS_TO_VERDICT


def agreed_job(config: RunConfig, ranks: Ranks, saved: Saved | None = None) -> Job:
    job = resolve_job(config, ranks.cluster, ranks.count, ranks.launcher_ranks, ranks.decide, saved)
    streams = [(stream.fingerprint, stream.proportions) for stream in (job.samples, job.validation) if stream]
    ranks.agree_on("the data", repr((streams, job.end_id, job.config.data.document_mask)))
    ranks.agree_on("the model", repr(job.source.spec))
    ranks.agree_on("run.callbacks", repr(config.run.callbacks))
    ranks.agree_on("the settings for compiling", repr((config.train.compile, config.train.one_pass_update)))
    shared = {
        "model": {"dropout", "init"},
        "data": {"seq_len", "skip_steps"},
        "train": True,
        "optimizer": True,
        "moe": True,
        "layout": True,
    }
    ranks.agree_on("the settings", job.config.model_dump_json(include=shared | {"checkpoint": True}))  # type: ignore[arg-type]
    if ranks.is_on_one_node and (warning := idle_nodes_warning()):
        return replace(job, cautions=[Caution("idle_nodes", warning, is_costly=True), *job.cautions])
    return job


def train_on(ranks: Ranks, config: RunConfig) -> RunFolder:
    with ExitStack() as claim:
        owner = _Owner(ranks, config, claim)
        with storage_trouble_goes_to(owner.note_storage_trouble):
            ranks.supervise(owner.attempt, owner)
    return owner.folder


class _Owner:
    """The one way into a run's folder. Every attempt, first or restarted and under any launcher, is `attempt`."""

    def __init__(self, ranks: Ranks, config: RunConfig, claim: ExitStack) -> None:
        self._ranks, self._config, self._claim, self.folder = ranks, config, claim, RunFolder(run_dir_of(config))
        self._unlogged: list[str] = []

    def attempt(self) -> None:
        ranks, folder = self._ranks, self.folder
        # A new folder is made only for a job that has passed its checks.
        folder.token = ranks.decide(lambda: self._hold(only_if_used=True))
        if ranks.is_leader:
            check_sinks(self._config.run)
            find_callbacks(self._config.run)
        with ExitStack() as pins:
            path, branch = ranks.decide(lambda: find_past(self._config, folder, pins))
            saved = Saved.read(place(path)) if path else None
            job = agreed_job(self._config.replace(run=branch), ranks, saved)
            has_work, folder.token = ranks.decide(lambda: (self._admit(job, saved), folder.token))
        if has_work:
            self._log_storage_trouble()
            if job.config.train.compile is True:
                ranks.expect_compiling()
            ranks.run(partial(run_loop, job, folder.token))

    def _hold(self, only_if_used: bool = False) -> str | None:
        """Takes the lock unless this job has it already, and returns its token."""
        if not self.folder.token and (self.folder.check_usable() or not only_if_used):
            self._claim.enter_context(self.folder.claimed())
        self.folder.check_owner()
        return self.folder.token

    def _admit(self, job: Job, saved: Saved | None) -> bool:
        if parent := saved if saved and saved.folder.path != self.folder.path else None:
            check_checkpoint(job, parent.manifest, parent.path)
            if parent.step == job.config.train.steps:
                raise InputError(
                    f"A branch from step {parent.step} would have no step to train. "
                    f"Give an earlier run.branch_step, or raise train.{job.config.train.length_key}."
                )
        self._hold()
        if parent:
            begin_branch(job.config, self.folder, parent)
            saved = Saved(self.folder.checkpoints.folder(parent.step), parent.manifest)
        return retried(admit)(job, self.folder, saved)

    def newest_checkpoint(self) -> int:
        with suppress(OSError, MeshwrightError):
            in_memory = (event.step for event in self.folder.read_events() if event.details.get("tier") == "memory")
            return max([0, *self.folder.checkpoints.steps(), *in_memory])
        return 0

    def record(self, failure: Failure) -> None:
        """The console gets it in any case, so a folder that cannot take it is no further error."""
        folder = self.folder
        with suppress(OSError, MeshwrightError), ExitStack() as stack:
            if failure.kind == "folder lost" or (failure.kind == "bad input" and not self._awaits_this_attempt()):
                return
            if not folder.token:
                stack.enter_context(folder.claimed())
                stack.callback(setattr, folder, "token", None)
            folder.step = folder.last_step()
            self._log_storage_trouble()
            details = {"ended_attempt": True, "would_recur": failure.would_recur, "gave_up": failure.gave_up}
            folder.log_event(failure.event_kind, "error", failure.message, failure.step, show=False, **details)
            folder.flush()

    def _awaits_this_attempt(self) -> bool:
        """Then a refusal is what ends the run. Otherwise it is a mistaken command, which changes nothing."""
        last = last_word(self.folder.read_events()) if self.folder.token else None
        is_requeued = os.environ.get("SLURM_RESTART_COUNT", "0") != "0"
        return last is not None and (last.awaits_restart or (is_requeued and last.kind == "stop"))

    def note_storage_trouble(self, message: str) -> None:
        """Until it is known that the folder may be written, the event waits."""
        tell(f"warning: {message}")
        self._unlogged.append(message)

    def _log_storage_trouble(self) -> None:
        self.folder.check_owner(or_released=True)
        if self._ranks.is_leader:
            self.folder.events.cut()
        messages, self._unlogged = self._unlogged, []
        for message in messages:
            self.folder.log_event("storage", "warning", message, self.folder.last_step(), show=False)
        self.folder.flush()


def run_loop(job: Job, token: str | None, context: RankContext, stop_after: int | None = None) -> None:
    if job.config.train.deterministic:
        make_deterministic(context.device.type)
    folder = RunFolder(job.run_dir, token)
    log = partial(folder.log_event, "storage", "warning")
    # In an object store, all ranks' lines about one outage would contend for one object.
    with storage_trouble_goes_to(log) if isinstance(folder.path, Path) or dist.get_rank() == 0 else nullcontext():
        try:
            Loop(job, context, folder).run(stop_after)
        except Exception as error:
            if not isinstance(error, StorageFault):
                folder.flush()
            raise


def check_on(ranks: Ranks, config: RunConfig) -> list[dict[str, Any]]:
    """On the leader, the events of the trial."""
    if ranks.is_leader:
        RunFolder(run_dir_of(config)).check_usable()
        check_sinks(config.run)
        find_callbacks(config.run)
    job = agreed_job(config, ranks)
    # On the run's own storage, which is what the save is to try, and which all nodes share.
    home = job.run_dir
    while isinstance(home, Path) and not home.is_dir():
        home = home.parent
    folder = RunFolder(home / (TRIAL_FOLDER if home == job.run_dir else f"{TRIAL_FOLDER}-{job.run_dir.name}"))
    memory = config.checkpoint.memory if uses_memory_tier(job.config, job.source.spec, job.prediction) else False
    trial = job.config.replace(
        run={
            "dir": folder.path,
            "profile_steps": (),
            "tensorboard": False,
            "wandb": None,
            "callbacks": (),
            "branch_from": None,
            "branch_step": None,
        },
        # The speed that matters, and the most memory, are those of the full batch.
        train={"steps": max(job.config.train.steps, STEPS_TO_VERDICT + 1), "batch_ramp": ()},
        checkpoint={"every": STEPS_TO_VERDICT, "mtbf": None, "cost": None, "keep_every": None, "memory": memory},
    )
    with ExitStack() as stack:
        if ranks.is_leader:
            claim = stack.enter_context(ExitStack())
            claim.enter_context(folder.claimed())
            # Only a folder that was ours goes, and after its lock is closed: NFS keeps an open file's folder alive.
            stack.callback(remove_tree, folder.path)
            stack.callback(claim.close)
        ranks.decide(lambda: _clear(folder.path))
        ranks.run(partial(run_loop, replace(job, config=trial, validation=None), None, stop_after=STEPS_TO_VERDICT))
        return list(folder.events.records()) if ranks.is_leader else []


def _clear(folder: Place) -> bool:
    """Of what a check that was killed has left."""
    try:
        for entry in folder.glob("[!.]*"):
            remove_tree(entry, must=True) if entry.is_dir() else entry.unlink()
    except OSError as error:
        raise InputError(f"Cannot clear {folder}: {error.strerror}. Remove it.") from error
    return True


def verify_on(ranks: Ranks, config: RunConfig) -> tuple[Job, Scope, Verdict | None]:
    """The leader has the verdict."""
    job = agreed_job(config, ranks)
    scope = choose_scope(job.request, job.layout)
    ranks.agree_on("the part of the job that fits one device", repr(scope))
    if ranks.is_leader and ranks.count == 1:
        tell("warning: one rank splits nothing. Set layout.tp, .cp, .pp, .dp or .ep, or give --nproc.")
    text = ranks.run(partial(_verify, job, scope))
    return job, scope, Verdict.from_json(text) if ranks.is_leader else None


def _verify(job: Job, scope: Scope, context: RankContext) -> str | None:
    if job.config.train.deterministic:
        make_deterministic(context.device.type)
    verdict = Verification(job, scope, context).run()
    return verdict.to_json() if verdict else None
