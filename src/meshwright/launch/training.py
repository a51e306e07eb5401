"""`train`, from the launcher's side: resolve the job, claim its folder, and run it until it ends or must."""

import functools
from contextlib import ExitStack

from meshwright.dashboards.choice import check_sinks
from meshwright.kernels.device import make_deterministic
from meshwright.launch.failure import Failure
from meshwright.launch.ranks import Ranks
from meshwright.launch.restarts import DEFAULT_MAX_RESTARTS, RestartPolicy
from meshwright.spec.settings import RunConfig
from meshwright.trainer.compatibility import has_work_left
from meshwright.trainer.job import Job, resolve_job, run_dir_of
from meshwright.trainer.loop import Loop
from meshwright.trainer.rank_context import RankContext
from meshwright.trainer.run_folder import RunFolder


def agreed_job(config: RunConfig, ranks: Ranks) -> Job:
    job = resolve_job(config, ranks.cluster, ranks.count, ranks.launcher_ranks, ranks.decide)
    streams = [(stream.fingerprint, stream.proportions) for stream in (job.samples, job.validation) if stream]
    ranks.agree_on("the data", repr((streams, job.end_id, job.config.data.document_mask)))
    ranks.agree_on("the model", repr(job.source.spec))
    ranks.agree_on("the settings for compiling", repr((config.train.compile, config.train.one_pass_update)))
    shared = {"model": {"dropout", "init"}, "data": {"seq_len"}, "train": True, "optimizer": True, "layout": True}
    ranks.agree_on("the settings", job.config.model_dump_json(include=shared | {"checkpoint": True}))  # type: ignore[arg-type]
    return job


def train_on(ranks: Ranks, config: RunConfig) -> RunFolder:
    folder = RunFolder(run_dir_of(config))
    if ranks.is_leader:
        folder.check_usable()
        check_sinks(config.run)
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
            policy = RestartPolicy(limit, lambda: max(folder.shelf.steps(), default=0))
            ranks.run(functools.partial(run_loop, job), record, policy.refusal)
    return folder


def run_loop(job: Job, context: RankContext, stop_after: int | None = None) -> None:
    if job.config.train.deterministic:
        make_deterministic(context.device.type)
    Loop(job, context).run(stop_after)
