"""The process that follows metrics.jsonl and feeds one sink. The file is its queue, so it may lag by any amount.

It tells its keeper how it is doing in JSON lines, on a socket. When that closes, it sends what is left and ends.
"""

import fcntl
import json
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from meshwright.runlog.dashboards.keeper import CLOSING_LIMIT_S
from meshwright.runlog.dashboards.sink import Bookmark, Sink, workspace
from meshwright.runlog.folder import RunFolder
from meshwright.runlog.lock import flock
from meshwright.runlog.log_file import Log
from meshwright.storage.files import Place, place, replace_file

_POLL_S = 1.0
_LINES_AT_ONCE = 500


class _Keeper:
    def __init__(self, descriptor: int) -> None:
        self._socket, self.has_gone, self.left_in_order = socket.socket(fileno=descriptor), threading.Event(), False
        self._socket.set_inheritable(False)
        threading.Thread(target=self._listen, daemon=True).start()

    def tell(self, **news: object) -> None:
        with suppress(OSError):
            self._socket.sendall(json.dumps(news).encode() + b"\n")

    def _listen(self) -> None:
        with suppress(OSError):
            self.left_in_order = bool(self._socket.recv(1))
        self.has_gone.set()
        # After a kill, nobody else is left to end a sink that hangs.
        time.sleep(2 * CLOSING_LIMIT_S)
        os.killpg(0, signal.SIGKILL)


class _Tail:
    def __init__(self, log: Log, last_step: int) -> None:
        self._log, self._offset, self._last_step = log, 0, last_step

    def new_lines(self) -> Iterator[dict[str, Any]]:
        for line, end in self._log.scan(self._offset):
            self._offset = end
            if line["step"] > self._last_step:
                self._last_step = line["step"]
                yield line


def _open_sink(name: str, run_dir: Place, bookmark: Bookmark, resumed_step: int) -> Sink:
    if name == "tensorboard":
        from meshwright.runlog.dashboards.tensorboard_sink import TensorBoardSink

        return TensorBoardSink(workspace(run_dir) / name, run_dir / name, min(bookmark.step, resumed_step))
    from meshwright.runlog.dashboards.wandb_sink import WandbSink

    return WandbSink(run_dir, bookmark)


def _feed(name: str, run_dir: Place, resumed_step: int, keeper: _Keeper) -> None:
    bookmark_path = run_dir / name / "bookmark.json"
    bookmark = Bookmark.read(bookmark_path)

    def keep_bookmark() -> None:
        replace_file(bookmark_path, bookmark.model_dump_json().encode())

    keep_bookmark()
    sink = _open_sink(name, run_dir, bookmark, resumed_step)
    tail, bookmark.step = _Tail(RunFolder(run_dir).metrics, sink.last_step), sink.last_step
    keep_bookmark()
    keeper.tell(opened=sink.whereabouts)
    while True:
        is_last_look = keeper.has_gone.is_set()
        while lines := list(islice(tail.new_lines(), _LINES_AT_ONCE)):
            for line in lines:
                bookmark.step = line.pop("step")
                line |= {f"val_loss/{path}": loss for path, loss in line.get("val_loss_by_source", {}).items()}
                line |= {f"expert_load/layer-{layer}": load for layer, load in line.get("expert_load", {}).items()}
                sink.write(bookmark.step, {key: value for key, value in line.items() if isinstance(value, int | float)})
            sink.flush()
            if sink.keeps_steps:
                keep_bookmark()
            keeper.tell()
        if is_last_look:
            sink.close(attempt_failed=not keeper.left_in_order)
            return keep_bookmark() if sink.keeps_steps else None
        keeper.tell()
        keeper.has_gone.wait(_POLL_S)


def main(name: str, run_dir: str, resumed_step: str, descriptor: str) -> None:
    # A scheduler sends these to every process of a job, and the job still has steps to log.
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    keeper = _Keeper(int(descriptor))
    try:
        with (workspace(place(run_dir)) / name / ".lock").open("ab") as lock:
            # The feeder of an attempt that was killed may still be finishing.
            flock(lock.fileno(), fcntl.LOCK_EX)
            _feed(name, place(run_dir), int(resumed_step), keeper)
    except Exception as error:
        keeper.tell(failed=f"{type(error).__name__}: {error}")
        raise
    keeper.tell(done=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
