"""A kill or a full disk at any point of a save leaves a run that can go on."""

import errno
import io
import itertools
import multiprocessing
import os
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from meshwright.checkpoint.directory import checkpoint_dir
from meshwright.checkpoint.reader import Checkpoint
from meshwright.checkpoint.shard_file import ShardWriter
from tests.checkpoint.saved import TINY, contents, known_tensors, save
from tests.support.tiers import first_tier


@contextmanager
def intercepted(before):
    """Calls `before(operation, path)` ahead of everything that changes the disk. Each write lands in two halves."""

    class File(io.FileIO):
        def write(self, data):
            half = len(data) // 2
            before("write", Path(self.name))
            written = super().write(data[:half])
            before("write", Path(self.name))
            return written + super().write(data[half:])

    def open_path(path, mode="r", *args, real=Path.open, **keys):
        if mode == "rb":
            return real(path, mode, *args, **keys)
        before("create", path)
        return io.BufferedWriter(File(path, mode), buffer_size=8192)

    def announced(operation, real):
        def call(target, *args, **keys):
            before(operation, Path(f"/proc/self/fd/{target}").readlink() if operation == "fsync" else Path(target))
            return real(target, *args, **keys)

        return call

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "open", open_path)
        for operation in ("fsync", "mkdir", "rename", "unlink", "rmdir"):
            patch.setattr(os, operation, announced(operation, getattr(os, operation)))
        yield


def operations_of(checkpoints, step, keep):
    seen = []
    with intercepted(lambda operation, path: seen.append((operation, path.name))):
        assert save(checkpoints, step, keep=keep).error is None
    return seen


def save_with_fault(checkpoints, step, keep, is_due, fault):
    counter = itertools.count()
    with intercepted(lambda *_: is_due(next(counter)) and fault()):
        return save(checkpoints, step, keep=keep)


def no_space():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def kill(checkpoints, step, keep, point, _):
    arguments = (checkpoints, step, keep, lambda number: number == point, lambda: os.kill(os.getpid(), signal.SIGKILL))
    child = multiprocessing.get_context("fork").Process(target=save_with_fault, args=arguments, daemon=True)
    child.start()
    child.join()
    assert child.exitcode == -signal.SIGKILL


def fail_once(checkpoints, step, keep, point, operation):
    outcome = save_with_fault(checkpoints, step, keep, lambda number: number == point, no_space)
    # The one error that does no harm: the folder that could not be made was there already.
    assert "No space left" in (outcome.error or outcome.pruning_error or "") or operation[0] == "mkdir"
    assert outcome.error or checkpoints.steps()[0] == step
    assert not checkpoints.scratch(step, "attempt").exists()


def stay_full(checkpoints, step, keep, point, _):
    outcome = save_with_fault(checkpoints, step, keep, lambda number: number >= point, no_space)
    assert "No space left" in (outcome.error or outcome.pruning_error)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("keep", first_tier([0, 1, 2], every=2), ids=["first save", "keep=1", "keep=2"])
@pytest.mark.parametrize("fault", [kill, fail_once, stay_full])
def test_a_fault_at_every_operation_leaves_a_loadable_run(tmp_path, fault, keep):
    earlier, step, keep = range(1, keep + 1), keep + 1, max(keep, 1)
    (template := tmp_path / "template").mkdir()
    for number in earlier:
        save(checkpoint_dir(template / "checkpoints"), number)

    def fresh(name):
        return checkpoint_dir(shutil.copytree(template, tmp_path / name) / "checkpoints")

    undisturbed = fresh("undisturbed")
    expected = {number: contents(undisturbed.folder(number)) for number in earlier}
    operations = operations_of(undisturbed, step, keep)
    expected[step] = contents(undisturbed.folder(step))
    removals = {"unlink", "rmdir"} if earlier else {"unlink"}
    assert {operation for operation, _ in operations} == {"mkdir", "create", "write", "fsync", "rename"} | removals

    for point, operation in enumerate(operations):
        fault(checkpoints := fresh(str(point)), step, keep, point, operation)
        steps = checkpoints.steps()
        assert set(steps) >= set(earlier) or (steps[0] == step and len(steps) >= keep), operation
        for listed in steps:
            assert contents(checkpoints.folder(listed)) == expected[listed], operation
            Checkpoint(checkpoints.folder(listed)).verify()
        checkpoints.clear_scratch()
        following = max(steps, default=0) + 1
        assert save(checkpoints, following, keep=1)[2:] == (None, None), operation
        assert [entry.name for entry in checkpoints.path.iterdir()] == [checkpoints.folder(following).name], operation


def test_each_thing_is_on_the_disk_before_anything_relies_on_it(run):
    save(run.checkpoints, 1)
    operations = [seen for seen, _ in itertools.groupby(operations_of(run.checkpoints, 2, keep=1))]
    scratch = run.checkpoints.scratch(2, "attempt").name

    def written(name):
        return [("create", name), ("write", name), ("fsync", name)]

    removals = [operation for operation, _ in operations[-4:]]
    assert removals == ["unlink", "unlink", "unlink", "rmdir"]
    assert [seen for seen in operations[:-4] if seen[0] not in ("mkdir", "unlink")] == [
        *written("rank-00001.safetensors"),
        *written("rank-00000.safetensors"),
        ("fsync", scratch),
        *written("manifest.json"),
        ("fsync", scratch),
        ("rename", scratch),
        ("fsync", "checkpoints"),
        ("fsync", "run"),
        ("rename", "step-00000001"),
        ("fsync", "checkpoints"),
    ]


def test_a_save_never_replaces_one_of_the_same_step(run):
    save(run.checkpoints, 1)
    before = contents(run.path)
    assert save(run.checkpoints, 1, tensors=known_tensors(TINY, 5)).error
    assert contents(run.path) == before


def test_a_state_that_is_not_finite_does_not_push_out_a_good_one(run):
    save(run.checkpoints, 1)
    before, tensors = contents(run.path), known_tensors(TINY, 2)
    tensors["exp_avg_sq", "lm_head.weight"][-1, -1] = np.inf
    assert "on rank 1, lm_head.weight:exp_avg_sq" in save(run.checkpoints, 2, tensors=tensors, keep=1).error
    assert contents(run.path) == before


def test_shards_on_a_disk_that_rank_0_cannot_see_are_not_published(run, tmp_path, monkeypatch):
    def write(self, path, real=ShardWriter.write):
        return real(self, path if "00000" in path.name else tmp_path / path.name)

    monkeypatch.setattr(ShardWriter, "write", write)
    assert "storage that all nodes share" in save(run.checkpoints, 1).error
    assert run.checkpoints.steps() == []


def test_a_removal_that_failed_is_tried_again_with_the_next_save(run):
    save(run.checkpoints, 1)
    with intercepted(lambda operation, _: operation == "rmdir" and no_space()):
        assert save(run.checkpoints, 2, keep=1).pruning_error
    save(run.checkpoints, 3, keep=1)
    assert [entry.name for entry in run.checkpoints.path.iterdir()] == ["step-00000003"]


def test_pruning_removes_only_the_runs_own_checkpoints(run, tmp_path):
    save(other := checkpoint_dir(tmp_path / "other"), 1)
    save(run.checkpoints, 2)
    kept = {run.checkpoints.set_aside(2).name, "step-000000003", "step-00000003.best"}
    for name in kept:
        (run.checkpoints.path / name).mkdir(exist_ok=True)
    run.checkpoints.folder(1).symlink_to(other.folder(1))
    assert save(run.checkpoints, 10**8, keep=1)[2:] == (None, None)
    assert {entry.name for entry in run.checkpoints.path.iterdir()} == kept | {"step-100000000"}
    Checkpoint(other.folder(1)).verify()
