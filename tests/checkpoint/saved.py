"""Checkpoints of known values, written by the real savers of all ranks in this one process, and ways to spoil them."""

import json
from dataclasses import asdict

import numpy as np
import torch.distributed as dist
import xxhash

from meshwright.checkpoint.index import describe_groups
from meshwright.checkpoint.manifest import KINDS, NAME, VERSION, Manifest, RunState, seal
from meshwright.checkpoint.saver import Publisher, Saver
from meshwright.checkpoint.shard_file import Piece
from meshwright.config.settings import RunConfig
from meshwright.models.families import parse_config
from meshwright.spec.buckets import plan_buckets
from meshwright.spec.layout import Layout
from meshwright.spec.params import whole_box

SEQ_LEN = 16
TINY = {
    "model_type": "llama",
    "num_hidden_layers": 1,
    "hidden_size": 8,
    "num_attention_heads": 2,
    "intermediate_size": 13,
    "vocab_size": 101,
}


def known_tensors(config, seed):
    """By kind and name, each as a matrix."""
    random, shapes = np.random.default_rng(seed), parse_config(config, "test").shapes
    return {
        (kind, name): random.random(whole_box(shape).shape, dtype=np.float32)
        for kind in KINDS
        for name, shape in shapes.items()
    }


def boxes_of(model, layout, rank, saving):
    """The names and boxes that a rank saves, or that it loads. For layouts without cp."""
    tp, pp, dp = (layout.coordinate(rank, axis) for axis in ("tp", "pp", "dp"))
    return [
        (param.name, box)
        for plan in plan_buckets(model, layout, SEQ_LEN, tp, pp)
        if plan.is_first_copy or not saving
        for param, box, _ in plan.pieces(plan.part(dp) if plan.zero or saving else slice(0, plan.size))
    ]


def save(checkpoints, step, layout=Layout(tp=2), config=TINY, tensors=None, keep=9):  # noqa: B008
    """The ranks write one after another, rank 0 last, so that the order of all operations repeats."""
    model, tensors = parse_config(config, "test"), tensors or known_tensors(config, step)
    state = RunState(
        step=step,
        data={"position": step, "fingerprint": "data", "tokens": 1000, "tokenizer": None, "seq_len": SEQ_LEN}
        | {"places": {}},
        random={"seed": 0},
        settings=RunConfig(train={"precision": "fp32"}, layout=asdict(layout)).model_dump(mode="json"),
        config=config,
        generation_config=None,
    )

    def publish(scratch, state, files):
        groups, shapes = describe_groups(model, layout, SEQ_LEN), model.shapes
        manifest = Manifest(version=VERSION, state=state, kinds=KINDS, shapes=shapes, groups=groups, files=files)
        checkpoints.publish(scratch, manifest)

    checkpoints.path.parent.mkdir(exist_ok=True)
    store, outcomes = dist.HashStore(), []
    for rank in reversed(range(layout.devices)):
        pieces = [
            Piece(kind, name, box, tensors[kind, name][box.within(whole_box(tensors[kind, name].shape))])
            for kind in KINDS
            for name, box in boxes_of(model, layout, rank, saving=True)
            if (kind, name) in tensors
        ]
        publisher = None if rank else Publisher(publish, lambda: checkpoints.prune(keep), outcomes.append)
        saver = Saver(checkpoints, store, "attempt", rank, layout.devices, pieces, publisher)
        saver.start(state, lambda: None)
        saver.wait()
    return outcomes.pop()


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def flip(path, bit):
    data = bytearray(path.read_bytes())
    data[bit // 8] ^= 1 << bit % 8
    path.write_bytes(data)


def manifest_of(folder):
    content = json.loads((folder / NAME).read_bytes())
    del content["checksum"]
    return content


def reseal(folder, change):
    """Edit the manifest in such a way that its checksum does not give the edit away."""
    content = manifest_of(folder)
    change(content)
    (folder / NAME).write_bytes(seal(content))


def split_shard(path):
    raw = path.read_bytes()
    end = 8 + int.from_bytes(raw[:8], "little")
    return raw[8:end], raw[end:]


def reseal_header(folder, text):
    """Give the first shard another header, and the manifest that header's checksum."""
    path = folder / "rank-00000.safetensors"
    header = len(text).to_bytes(8, "little") + text
    record = {"size": path.write_bytes(header + split_shard(path)[1])}
    record["header_checksum"] = xxhash.xxh3_64_hexdigest(header)
    reseal(folder, lambda content: content["files"][0].update(record))
