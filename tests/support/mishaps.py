"""What can go wrong around a run, as its own ranks bring it about: at a known step, and once."""

import errno
import io
import json
import os
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np

from meshwright.trainer.step import Trainer
from tests.support.program import planted


def failing(owner, name, times, code=errno.ESTALE, only=""):
    """A patch by which the next calls of a function fail, if their first argument has `only` in it."""
    real, left = getattr(owner, name), [times]

    def call(first, *args, **keys):
        if left[0] and only in str(getattr(first, "path", first)):
            left[0] -= 1
            raise OSError(code, os.strerror(code))
        return real(first, *args, **keys)

    return patch.object(owner, name, call)


def edit(path):
    """One token, in place, with the file's time put back."""
    before, tokens = path.stat(), np.load(path, mmap_mode="r+")
    tokens[len(tokens) // 2] ^= 1
    tokens.flush()
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace(path):
    np.save(path.with_name("new.npy"), np.load(path)[::-1])
    path.with_name("new.npy").replace(path)


def damage_newest_checkpoint(run_dir):
    """Unless it is the only one."""
    for folder in sorted(run_dir.glob("checkpoints/step-*"))[1:][-1:]:
        shard = folder / "rank-00000.safetensors"
        shard.write_bytes(shard.read_bytes()[:-8] + b"bit rot!")


def bad_console(kind):
    """A file to write to, and whatever must stay open with it."""
    if kind == "full":
        return [Path("/dev/full").open("w")]
    reader, writer = os.openpty() if kind == "closed terminal" else os.pipe()
    if kind != "paused":
        os.close(reader)
        return [os.fdopen(writer, "w")]
    os.set_blocking(writer, False)
    while io.FileIO(writer, "w", closefd=False).write(b"." * 4096):
        pass
    os.set_blocking(writer, True)
    return [os.fdopen(writer, "w"), os.fdopen(reader)]


CONSOLES = ("dead pipe", "paused", "full", "closed terminal")
_kept_open = []


def _lose_console(kind):
    _kept_open.append(files := bad_console(kind))
    for stream in (1, 2):
        os.dup2(files[0].fileno(), stream)


def _die():
    os.kill(os.getpid(), signal.SIGKILL)


# Each gets a folder with run/, tokens.npy and source/.
MISHAPS = {
    "kill": lambda stage: _die(),
    "hang-up": lambda stage: os.killpg(0, signal.SIGHUP),
    "stale tokens": lambda stage: failing(os, "pread", 2).start(),
    "stale log": lambda stage: failing(io, "open", 2, only="metrics.jsonl").start(),
    "failed sync": lambda stage: failing(os, "fsync", 2, errno.EIO).start(),
    "unreadable tokens": lambda stage: failing(os, "pread", 99, errno.EIO).start(),
    "edited tokens": lambda stage: edit(stage / "tokens.npy"),
    "replaced tokens": lambda stage: replace(stage / "tokens.npy"),
    "replaced tokens and a kill": lambda stage: (replace(stage / "tokens.npy"), _die()),
    "removed tokens": lambda stage: (stage / "tokens.npy").unlink(),
    "touched tokens": lambda stage: (stage / "tokens.npy").touch(),
    "removed source and a kill": lambda stage: (shutil.rmtree(stage / "source", ignore_errors=True), _die()),
    "damaged checkpoint and a kill": lambda stage: (damage_newest_checkpoint(stage / "run"), _die()),
    "moved folder": lambda stage: (stage / "run").rename(stage / "moved"),
    "takeover": lambda stage: (stage / "run/.meshwright.lock").write_text("token 1 another-host"),
    **{f"console: {kind}": lambda stage, kind=kind: _lose_console(kind) for kind in CONSOLES},
}
NO_FLOCK = (
    f"import fcntl; from tests.support.mishaps import failing; failing(fcntl, 'flock', -1, {errno.ENOSYS}).start()"
)


def striking(stage, plan, setup=""):
    """A program's environment. `plan` has (step, rank, name in MISHAPS)."""
    (stage / "plan.json").write_text(json.dumps(plan))
    setup += "\nfrom tests.support.mishaps import strike\nimport meshwright.retries as r; r.PAUSES_S = (0.01,) * 5"
    return planted(stage, f"strike({str(stage)!r}, step, rank)", setup=setup) | {"OMP_NUM_THREADS": "1"}


def strike(stage, step, rank):
    for number, (*when, name) in enumerate(json.loads(Path(stage, "plan.json").read_text())):
        if when == [step, rank] and not (mark := Path(stage, f"struck-{number}")).exists():
            mark.touch()
            MISHAPS[name](Path(stage))


class Before:
    """A `plant` for the pool: rank 0 calls `action(*args)` before that step."""

    def __init__(self, step, action, *args):
        self.step, self.action, self.args = step, action, args

    @contextmanager
    def __call__(self):
        real = Trainer.step

        def step(trainer, batch):
            if (batch.step, trainer._mesh.rank) == (self.step, 0):
                self.action(*self.args)
            return real(trainer, batch)

        with patch.object(Trainer, "step", step):
            yield
