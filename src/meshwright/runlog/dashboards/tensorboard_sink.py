"""TensorBoard: one event file for each attempt."""

import time
from collections.abc import Mapping
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.event_file_writer import EventFileWriter


class TensorBoardSink:
    keeps_steps = True

    def __init__(self, folder: Path, last_step: int) -> None:
        self.last_step, self.whereabouts = last_step, f"`tensorboard --logdir {folder}` shows the run."
        self._writer = EventFileWriter(str(folder))
        # On this event, TensorBoard forgets what earlier files say of the steps that are about to be redone.
        restart = SessionLog(status=SessionLog.START)
        self._writer.add_event(Event(wall_time=time.time(), step=last_step + 1, session_log=restart))

    def write(self, step: int, figures: Mapping[str, float]) -> None:
        values = [Summary.Value(tag=name, simple_value=figure) for name, figure in figures.items()]
        self._writer.add_event(Event(wall_time=time.time(), step=step, summary=Summary(value=values)))

    def flush(self) -> None:
        self._writer.flush()

    def close(self, attempt_failed: bool) -> None:
        self._writer.close()
