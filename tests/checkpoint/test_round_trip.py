"""Real trainers on real ranks: what they save, and what other layouts get back."""

import json
import re
import threading
import uuid
from dataclasses import asdict

import pytest
import torch
import torch.distributed as dist
from safetensors import safe_open

from meshwright.checkpoint.manifest import KINDS
from meshwright.checkpoint.reader import Checkpoint
from meshwright.checkpoint.shard_file import ShardWriter
from meshwright.comm.mesh import build_mesh
from meshwright.config.settings import RunConfig
from meshwright.errors import InputError
from meshwright.runlog.folder import RunFolder
from meshwright.spec.layout import Layout
from meshwright.spec.params import whole_box
from meshwright.trainer.batch import read_batch
from meshwright.trainer.resume import restore
from meshwright.trainer.saving import Checkpointer
from meshwright.trainer.step import Trainer
from tests.checkpoint.saved import SEQ_LEN, TINY, contents, known_tensors, save
from tests.support.attempts import local_job
from tests.support.cases import held_pieces, merge_pieces
from tests.support.program import save_tokens
from tests.support.tiers import first_tier

# Tied embeddings, biases, and a single KV head that every tensor rank copies.
CONFIG = TINY | {
    "model_type": "qwen2",
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "tie_word_embeddings": True,
}
BATCH = 12
LAYOUTS = [
    Layout(),
    Layout(dp=3, zero=0),
    Layout(tp=2, pp=2),
    Layout(pp=4),
    Layout(tp=2, dp=2, zero=3, order=("dp", "pp", "cp", "tp")),
    Layout(cp=2, dp=2, zero=2, order=("dp", "tp", "cp", "pp")),
    Layout(pp=2, dp=2, schedule="interleaved", virtual_stages=2),
]


class Rank:
    def __init__(self, device, config, store_path):
        self.job = job = local_job(config, dist.get_world_size())
        self.mesh = build_mesh(job.layout, job.source.spec, device)
        self.trainer = Trainer(job.config, job.source.spec, self.mesh)
        self.folder, self.store = RunFolder(job.run_dir), dist.FileStore(str(store_path))

    def restore(self):
        return restore(self.job, self.mesh, self.trainer, self.folder, self.store)

    def train(self, *steps):
        samples = self.job.samples
        for step in steps:
            self.trainer.step(read_batch(self.mesh, samples, range((step - 1) * BATCH, step * BATCH), step)[0])

    def start_save(self, step):
        saves = Checkpointer(self.job, self.mesh, self.trainer, self.folder, self.store)
        saves.save(step, self.job.stream)
        return saves

    def state(self):
        return {kind: held_pieces(self.trainer, buffers) for kind, buffers in self.trainer.state().items()}


def _on_rank(device, config, store_path, action):
    return action(Rank(device, config, store_path))


@pytest.fixture
def on(pool, run, tmp_path):
    """Runs an action on all ranks of a layout, and gives the whole tensors of the state that it returns."""
    (source := tmp_path / "config.json").write_text(json.dumps(CONFIG))
    data = save_tokens(tmp_path / "tokens.npy", 2000)
    run.path.mkdir()

    def on(layout, action, precision="fp32"):
        config = RunConfig(
            model={"source": str(source)},
            data={"train": str(data), "seq_len": SEQ_LEN},
            train={"global_batch": BATCH, "precision": precision},
            layout=asdict(layout),
            run={"dir": str(run.path)},
        )
        states = pool.run(layout.devices, _on_rank, config, tmp_path / uuid.uuid4().hex, action)
        return {
            (kind, name): tensor
            for kind in KINDS
            for name, tensor in merge_pieces([state[kind] for state in states]).items()
        }

    return on


def train_and_save(rank):
    rank.restore()
    rank.train(1)
    rank.start_save(1).wait()
    return rank.state()


def resume(rank):
    stream = rank.restore().stream
    assert (stream.step, stream.position) == (1, BATCH)
    return rank.state()


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    assert [key for key in expected if actual[key].numpy().tobytes() != expected[key].numpy().tobytes()] == []


def read_with_safetensors(folder):
    """A reader written from docs/checkpoint-format.md alone. It also counts how often each element is stored."""
    manifest = json.loads((folder / "manifest.json").read_text())
    shapes = {(kind, name): shape for kind in manifest["kinds"] for name, shape in manifest["shapes"].items()}
    tensors, counts = ({key: torch.zeros(whole_box(shape).shape) for key, shape in shapes.items()} for _ in range(2))
    for file in manifest["files"]:
        with safe_open(folder / file["name"], "pt") as shard:
            for key in shard.keys():  # noqa: SIM118
                name, kind, top, left = re.fullmatch(r"(.+):(\w+)@(\d+),(\d+)", key).groups()
                tile = shard.get_tensor(key)
                place = slice(int(top), int(top) + tile.shape[0]), slice(int(left), int(left) + tile.shape[1])
                tensors[kind, name][place] = tile
                counts[kind, name][place] += 1
    return tensors, counts


@pytest.mark.parametrize("number", first_tier(range(len(LAYOUTS)), every=2), ids=list(map(str, LAYOUTS)))
def test_each_element_is_stored_once_and_comes_back_on_other_layouts(on, run, number):
    precision = ("fp32", "bf16")[number % 2]
    saved = on(LAYOUTS[number], train_and_save, precision)
    assert all(tensor.any() for (_, name), tensor in saved.items() if "k_proj.bias" not in name)
    stored, counts = read_with_safetensors(run.checkpoints.folder(1))
    assert [key for key, count in counts.items() if (count != 1).any()] == []
    assert_same_bits(stored, saved)
    for distance in (0, 1, 3):
        assert_same_bits(on(LAYOUTS[(number + distance) % len(LAYOUTS)], resume, precision), saved)


def layer_of(name):
    return int(name.split(".")[2]) if name.startswith("model.layers.") else -1


def save_numbered_layers(rank):
    rank.trainer.load_state(lambda kind, name, box: torch.full(box.shape, layer_of(name)))
    rank.start_save(1).wait()
    return rank.state()


def test_layers_keep_their_place_at_another_pipeline_depth(on):
    on(Layout(), save_numbered_layers)
    for pp in (2, 4):
        found = {key: tensor.unique().tolist() for key, tensor in on(Layout(pp=pp), resume).items()}
        assert found == {(kind, name): [layer_of(name)] for kind, name in found}
        assert {layer_of(name) for _, name in found} == {-1, 0, 1, 2, 3}


def go_on(rank):
    resume(rank)
    rank.train(2)
    return rank.state()


def go_on_with_stale_state(rank):
    rank.trainer.load_state(lambda kind, name, box: torch.full(box.shape, 0.5))
    rank.train(7)
    for bucket in rank.trainer.parameters.buckets:
        bucket.owned_grad.fill_(1e3)
    return go_on(rank)


@pytest.mark.parametrize("zero", [1, 3])
def test_stale_gradients_moments_and_weights_change_nothing(on, zero):
    layout = Layout(dp=2, zero=zero)
    on(layout, train_and_save)
    assert_same_bits(on(layout, go_on_with_stale_state), on(layout, go_on))


@pytest.mark.parametrize("kind", KINDS)
def test_shards_that_lack_one_kind_of_one_tensor_are_refused(run, kind):
    tensors = known_tensors(TINY, 0)
    del tensors[kind, "model.norm.weight"]
    save(run.checkpoints, 1, tensors=tensors)
    with pytest.raises(InputError, match=f"the {kind} of model.norm.weight"):
        Checkpoint(run.checkpoints.folder(1)).verify()


def save_behind_three_steps(rank):
    released = threading.Event()

    def held_write(self, path, real=ShardWriter.write):
        released.wait()
        return real(self, path)

    rank.restore()
    rank.train(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ShardWriter, "write", held_write)
        saves = rank.start_save(1)
        rank.train(2, 3, 4)
        assert saves.is_busy
        released.set()
        saves.wait()
    return rank.state()


@pytest.mark.parametrize("layout", first_tier([Layout(), Layout(tp=2, dp=2, zero=0)], every=2), ids=str)
def test_a_save_that_training_overtakes_equals_a_synchronous_one(on, run, layout):
    at_step_1 = on(layout, train_and_save)
    synchronous = contents(run.checkpoints.set_aside(1))
    at_step_4 = on(layout, save_behind_three_steps)
    assert not torch.equal(at_step_4["weight", "model.norm.weight"], at_step_1["weight", "model.norm.weight"])
    assert contents(run.checkpoints.folder(1)) == synchronous
