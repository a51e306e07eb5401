"""Attempts at a run on the pool's ranks: the real loop, without the cost of a launcher."""

from contextlib import chdir, nullcontext, suppress
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch.distributed as dist

from meshwright.cluster.nominal import nominal_cluster
from meshwright.cluster.placement import Location
from meshwright.config.settings import RunConfig
from meshwright.errors import MeshwrightError
from meshwright.launch.failure import Failure
from meshwright.launch.survey import survey_hardware
from meshwright.launch.training import train_on
from meshwright.runlog.folder import RunFolder
from meshwright.spec.layout import devices_named
from meshwright.trainer.callback import RankContext
from meshwright.trainer.job import resolve_job, run_dir_of
from meshwright.trainer.loop import Loop
from meshwright.trainer.memory_saves import MemorySaves
from meshwright.trainer.past import Saved, newest_readable
from meshwright.trainer.saving import Checkpointer
from meshwright.watch.watchdog import Watchdog
from tests.support.program import read_lines


def local_job(config, devices=None):
    """On CPU ranks: by default as many as the degrees name."""
    devices = devices or devices_named(config.layout)
    path = newest_readable(RunFolder(run_dir_of(config)))
    return resolve_job(config, _local_cluster(devices), devices, saved=path and Saved.read(path))


def _local_cluster(devices):
    return nominal_cluster(survey_hardware("cpu", devices, ()), [Location((), "here", 0)] * devices)


class _Killed(Exception):
    pass


def _attempt_on_rank(device, work, folder, stop_at, die_at, plant, keepers=()):
    store, size = dist.PrefixStore("attempt", dist.distributed_c10d._get_default_store()), dist.get_world_size()
    run_loop, loops = Loop.run, []

    def is_stop_requested():
        step = loops[0]._run.step + 1
        if step == die_at:
            # A kill would also end the writer. Letting it finish keeps the outcome the same every time.
            for saves in loops[0]._callbacks:
                if isinstance(saves, Checkpointer):
                    saves.wait()
                if isinstance(saves, MemorySaves):
                    saves.after_run(None)
            raise _Killed
        return stop_at is not None and step >= stop_at and dist.get_rank() == size - 1

    unstarted = Watchdog(store, dist.get_rank(), size, 10, None, None)
    noted = patch.object(Loop, "run", lambda loop, *rest: (loops.append(loop), run_loop(loop, *rest)))
    try:
        with chdir(folder), suppress(_Killed), noted, plant() if plant else nullcontext():
            keeper = keepers[dist.get_rank() * len(keepers) // size] if keepers else None
            work(RankContext(device, size, store, unstarted, SimpleNamespace(is_set=is_stop_requested), keeper))
    except MeshwrightError as error:
        return error
    return None


class PoolLauncher:
    """A launcher of one attempt, with the pool's processes for its ranks."""

    is_leader, is_on_one_node, launcher_ranks = True, True, ()

    def __init__(self, pool, config, *blows):
        self._pool, self._blows, self.count = pool, blows, devices_named(config.layout)
        self.cluster = _local_cluster(self.count)

    def decide(self, question):
        return question()

    def agree_on(self, what, value):
        pass

    def expect_compiling(self):
        pass

    def run(self, work):
        for error in self._pool.run(self.count, _attempt_on_rank, work, Path.cwd(), *self._blows):
            if error:
                raise error

    def supervise(self, attempt, witness):
        try:
            attempt()
        except MeshwrightError as error:
            witness.record(Failure.of(error, rank=0))
            raise


class Run:
    """A run's folder and its usual settings."""

    def __init__(self, pool, path, *settings):
        self.pool, self.path, self.settings = pool, path, (*settings, f"run.dir={path}")

    def attempt(self, *changes, stop_at=None, die_at=None, plant=None, keepers=()):
        """`stop_at` is as a signal during that step, and `die_at` as a kill. `plant` makes a context for each rank.

        Each of the `keepers` stands for a node.
        """
        config = RunConfig.load(None, *self.settings, *changes)
        train_on(PoolLauncher(self.pool, config, stop_at, die_at, plant, keepers), config)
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
