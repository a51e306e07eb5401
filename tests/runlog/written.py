"""What the sinks wrote, read back as their own programs would."""

import json
import struct

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
_BLOCK, _HEADER = 32768, 7
_WHOLE, _LAST_PART = 1, 4


def tensorboard_curves(run_dir):
    """By name, a list of (step, value)."""
    events = EventAccumulator(str(run_dir / "tensorboard"), size_guidance={"scalars": 0}).Reload()
    return {tag: [(point.step, point.value) for point in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def wandb_records(run_dir, kind):
    """Of all attempts, in order. The files are LevelDB logs of protocol buffers."""
    records = []
    for path in sorted(run_dir.glob("wandb/offline-run-*/*.wandb"), key=lambda path: path.stat().st_mtime):
        content, offset, parts = path.read_bytes(), _HEADER, b""
        while offset + _HEADER <= len(content):
            _, size, part_kind = struct.unpack_from("<IHB", content, offset)
            parts += content[offset + _HEADER : offset + _HEADER + size]
            offset += _HEADER + size
            if -offset % _BLOCK < _HEADER:
                offset += -offset % _BLOCK
            if part_kind in (_WHOLE, _LAST_PART):
                records.append(Record.FromString(parts))
                parts = b""
    return [getattr(record, kind) for record in records if record.HasField(kind)]


def wandb_curve(run_dir, name):
    rows = [
        (row.step.num, {item.key or item.nested_key[0]: json.loads(item.value_json) for item in row.item})
        for row in wandb_records(run_dir, "history")
    ]
    return [(step, row[name]) for step, row in rows if name in row]
