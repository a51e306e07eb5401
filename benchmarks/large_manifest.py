"""The manifest of Llama 3 405B on 16,384 ranks: its size and cost, and the files that a rank opens to resume.

    python benchmarks/large_manifest.py

The index is the real one. The shards do not exist, so their sizes and checksums are made up.
"""

import tempfile
import time
from dataclasses import asdict
from pathlib import Path

from meshwright.checkpoint.index import Index, describe_groups
from meshwright.checkpoint.manifest import KINDS, NAME, Manifest, seal
from meshwright.checkpoint.reader import Checkpoint
from meshwright.config.settings import AXES, RunConfig
from meshwright.config.units import format_bytes
from meshwright.models.families import parse_config
from meshwright.models.presets import PRESETS
from meshwright.spec.buckets import plan_buckets
from meshwright.spec.layout import Layout

PRESET, SEQ_LEN = "llama3-405b", 8192
MODEL = parse_config(PRESETS[PRESET], PRESET)
SAVED_ON = Layout(tp=8, pp=16, dp=128)
OTHERS = [Layout(tp=8, pp=16, dp=120), Layout(tp=8, pp=8, dp=128), Layout(tp=4, pp=32, dp=64)]


def build_manifest():
    settings = RunConfig(model={"source": PRESET}, train={"precision": "bf16"}, layout=asdict(SAVED_ON))
    state = {
        "step": 1,
        "data": {"position": 2048, "fingerprint": "0" * 32, "tokens": 10**13, "tokenizer": None, "seq_len": SEQ_LEN},
        "random": {"seed": 0},
        "settings": settings.model_dump(mode="json"),
        "config": PRESETS[PRESET],
        "generation_config": None,
    }
    size = 4 * len(KINDS) * MODEL.parameter_count // SAVED_ON.devices
    files = [
        {"name": f"rank-{rank:05d}.safetensors", "size": size, "header_checksum": f"{rank:016x}"}
        for rank in range(SAVED_ON.devices)
    ]
    groups, shapes = describe_groups(MODEL, SAVED_ON, SEQ_LEN), MODEL.shapes
    return seal(Manifest(version=1, state=state, kinds=KINDS, shapes=shapes, groups=groups, files=files).model_dump())


def files_opened(manifest, layout):
    """For every 61st rank: the files that hold its state, and its share of the check that all files are there."""
    index, counts = Index(manifest.groups), []
    for rank in range(0, layout.devices, 61):
        tp, pp, dp = (layout.coordinate(rank, axis) for axis in ("tp", "pp", "dp"))
        files = set(range(rank, len(manifest.files), layout.devices))
        for plan in plan_buckets(MODEL, layout, SEQ_LEN, tp, pp):
            for param, box, _ in plan.pieces(plan.part(dp)):
                files.update(index.files_with(param.name, box))
        counts.append(len(files))
    return counts


def main():
    began = time.perf_counter()
    sealed = build_manifest()
    print(f"{format_bytes(len(sealed))} for {SAVED_ON.devices:,} ranks, built in {time.perf_counter() - began:.2f} s")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, NAME).write_bytes(sealed)
        began = time.perf_counter()
        manifest = Checkpoint(Path(folder)).manifest
        print(f"read, verified and indexed in {time.perf_counter() - began:.2f} s")
    for layout in (SAVED_ON, *OTHERS):
        counts, degrees = files_opened(manifest, layout), " ".join(f"{axis}={layout.degree(axis)}" for axis in AXES)
        print(f"resumed on {degrees}: a rank opens {min(counts)} to {max(counts)} files")


if __name__ == "__main__":
    main()
