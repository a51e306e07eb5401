"""TensorBoard: one event file for each attempt."""

import time
from collections.abc import Mapping
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from meshwright.storage.files import Place, copy_file

# Each upload is of the whole file, so they grow rarer as it grows.
_UPLOAD_EVERY_S, _UPLOAD_BYTES_PER_S = 30.0, 1e5


class TensorBoardSink:
    keeps_steps = True

    def __init__(self, folder: Path, home: Place, last_step: int) -> None:
        """The file is written in `folder`, and uploaded if its `home` is another."""
        self.last_step, self.whereabouts = last_step, f"`tensorboard --logdir {home}` shows the run."
        self._folder, self._home, self._upload_at = folder, home, 0.0
        earlier = {*folder.glob("events.*")}
        self._writer = EventFileWriter(str(folder))
        [self._file] = {*folder.glob("events.*")} - earlier
        # On this event, TensorBoard forgets what earlier files say of the steps that are about to be redone.
        restart = SessionLog(status=SessionLog.START)
        self._writer.add_event(Event(wall_time=time.time(), step=last_step + 1, session_log=restart))

    def write(self, step: int, figures: Mapping[str, float]) -> None:
        values = [Summary.Value(tag=name, simple_value=figure) for name, figure in figures.items()]
        self._writer.add_event(Event(wall_time=time.time(), step=step, summary=Summary(value=values)))

    def flush(self) -> None:
        self._writer.flush()
        self.keeps_steps = self._home == self._folder
        if time.monotonic() >= self._upload_at:
            self._upload()

    def close(self, attempt_failed: bool) -> None:
        self._writer.close()
        self._upload()

    def _upload(self) -> None:
        if self._home != self._folder:
            copy_file(self._file, self._home / self._file.name)
            self._upload_at = time.monotonic() + _UPLOAD_EVERY_S + self._file.stat().st_size / _UPLOAD_BYTES_PER_S
        self.keeps_steps = True
