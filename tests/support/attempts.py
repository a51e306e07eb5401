"""Attempts at a run on the pool's ranks: the real loop, without the cost of a launcher."""

from contextlib import nullcontext, suppress
from types import SimpleNamespace

import torch.distributed as dist

from meshwright.cluster.nominal import nominal_cluster
from meshwright.cluster.placement import Location
from meshwright.config.settings import RunConfig
from meshwright.errors import MeshwrightError
from meshwright.launch.survey import survey_hardware
from meshwright.runlog.folder import RunFolder
from meshwright.spec.layout import devices_named
from meshwright.trainer.callback import RankContext
from meshwright.trainer.compatibility import has_work_left
from meshwright.trainer.job import resolve_job
from meshwright.trainer.loop import Loop
from meshwright.trainer.saving import Checkpointer
from meshwright.watch.watchdog import Watchdog
from tests.support.program import read_lines


def local_job(config, devices=None):
    """On CPU ranks: by default as many as the degrees name."""
    devices = devices or devices_named(config.layout)
    cluster = nominal_cluster(survey_hardware("cpu", devices, ()), [Location((), "here", 0)] * devices)
    return resolve_job(config, cluster, devices)


class _Killed(Exception):
    pass


def _attempt_on_rank(device, job, stop_at, die_at, plant):
    store, size = dist.PrefixStore("attempt", dist.distributed_c10d._get_default_store()), dist.get_world_size()

    def is_stop_requested():
        step = loop._run.step + 1
        if step == die_at:
            # A kill would also end the writer. Letting it finish keeps the outcome the same every time.
            if isinstance(saves := loop._callbacks[-1], Checkpointer):
                saves.wait()
            raise _Killed
        return stop_at is not None and step >= stop_at and dist.get_rank() == size - 1

    unstarted = Watchdog(store, dist.get_rank(), size, 10, None, None)
    try:
        with suppress(_Killed), plant() if plant else nullcontext():
            loop = Loop(job, RankContext(device, size, store, unstarted, SimpleNamespace(is_set=is_stop_requested)))
            loop.run()
    except MeshwrightError as error:
        return error
    return None


class Run:
    """A run's folder and its usual settings."""

    def __init__(self, pool, path, *settings):
        self.pool, self.path, self.settings = pool, path, (*settings, f"run.dir={path}")

    def attempt(self, *changes, stop_at=None, die_at=None, plant=None):
        """`stop_at` is as a signal during that step, and `die_at` as a kill. `plant` makes a context for each rank."""
        config = RunConfig.load(None, *self.settings, *changes)
        job, folder = local_job(config), RunFolder(self.path)
        with folder.claimed():
            if has_work_left(job, folder):
                for error in self.pool.run(job.layout.devices, _attempt_on_rank, job, stop_at, die_at, plant):
                    if error:
                        raise error
        return self

    def column(self, key):
        return [line[key] for line in read_lines(self.path / "metrics.jsonl")]

    def events(self, kind):
        return events(self.path, kind)

    def saved_steps(self):
        return sorted(RunFolder(self.path).checkpoints.steps())


def events(run_dir, kind):
    return [event["message"] for event in read_lines(run_dir / "events.jsonl") if event["kind"] == kind]


def numbers(run_dir):
    """All that must not depend on what happened to the run on its way."""
    keys = ("step", "loss", "grad_norm", "lr", "batch_digest")
    lines = [[line[key] for key in keys] for line in read_lines(run_dir / "metrics.jsonl")]
    return lines, (run_dir / "model/model.safetensors").read_bytes()
