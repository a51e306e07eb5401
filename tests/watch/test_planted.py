"""Faults that the tests plant in the real loop, each of which must be reported with its cause."""

import json
import time
from contextlib import contextmanager
from dataclasses import dataclass
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from meshwright import InputError, RunError
from meshwright.checkpoint.manifest import seal
from meshwright.data.sample import samples
from meshwright.parallel.bucket import Bucket
from meshwright.spec.layout import Layout
from meshwright.trainer import loop
from meshwright.trainer.step import Trainer
from meshwright.watch.replicas import STEPS_TO_COVER_ALL
from tests.support.attempts import Run
from tests.support.cases import Case, held_pieces, merge_pieces
from tests.support.program import read_lines, save_tokens
from tests.support.tiers import first_tier


@pytest.fixture
def new_run(pool, model_folder, tmp_path):
    data = save_tokens(tmp_path / "tokens.npy", 64 * 8 + 1)
    model = [f"model.source={model_folder('qwen3', num_hidden_layers=2)}", "model.init=random"]
    sizes = [f"data.train={data}", "data.seq_len=8", "train.steps=12", "checkpoint.every=4"]
    return lambda *more: Run(pool, tmp_path / "run", *model, *sizes, *" ".join(more).split())


@dataclass
class Before:
    """Calls `fault(trainer)` before those steps, on that rank."""

    fault: object
    rank: int
    steps: range

    def __call__(self):
        step = Trainer.step

        def faulty(trainer, batch):
            if dist.get_rank() == self.rank and batch.step in self.steps:
                self.fault(trainer)
            return step(trainer, batch)

        return patch.object(Trainer, "step", faulty)


def flip_a_bit_of_a_moment(trainer):
    trainer.state()["exp_avg_sq"][-1].view(torch.int32)[5] ^= 1 << 20


@pytest.mark.parametrize(
    ("layout", "who"), [("layout.zero=0", "rank 2 against the other 3"), ("layout.zero_group=2", "ranks 0 and 2")]
)
def test_one_flipped_bit_names_its_rank_and_tensor_and_reaches_no_checkpoint(new_run, layout, who):
    run = new_run(f"layout.dp=4 {layout}")
    with pytest.raises(RunError, match=rf"{who}, in lm_head\.weight.*flipped bit"):
        run.attempt(plant=Before(flip_a_bit_of_a_moment, 2, range(8, 9)))
    assert run.saved_steps() == [4]


def test_the_rotating_sample_finds_it_without_any_save(new_run):
    run = new_run("layout.dp=2 layout.zero=0 checkpoint.every=never train.steps=40")
    with pytest.raises(RunError, match="differ: ranks 0 and 1, in lm_head"):
        run.attempt(plant=Before(flip_a_bit_of_a_moment, 1, range(2, 3)))
    assert len(run.column("step")) <= STEPS_TO_COVER_ALL


def no_sum_over_replica_group():
    return patch.object(Bucket, "sum_over_replica_group", lambda _: None)


def test_a_missing_sum_over_tp_stops_the_first_step(new_run):
    with pytest.raises(RunError, match=r"After step 1, replicas in a tp group differ.*layernorm.*not summed"):
        new_run("layout.tp=2").attempt(plant=no_sum_over_replica_group)


def poison_the_next_gradient(trainer):
    bucket = trainer.parameters.buckets[-1]
    start = bucket.start_reduction
    bucket.start_reduction = lambda: (bucket.grad[:24].fill_(torch.nan), start())


def poison_a_weight(trainer):
    trainer.parameters.buckets[-1].master[0] = torch.inf


@pytest.mark.parametrize(
    ("fault", "where"),
    [
        (poison_the_next_gradient, "in its own gradient, before the sum over data ranks: .*lm_head"),
        (poison_a_weight, "in its weights: lm_head"),
    ],
)
def test_a_nan_on_one_rank_is_traced_to_it(new_run, fault, where):
    run = new_run("layout.dp=4 layout.zero=1")
    with pytest.raises(RunError, match=f"Step 8 has .* update was skipped. It shows on rank 2; rank 2 has it {where}"):
        run.attempt(plant=Before(fault, 2, range(8, 9)))
    assert (run.saved_steps(), run.column("step")[-1]) == ([4], 7)


def _state_around_a_poisoned_step(device, case):
    mesh, trainer = case.build(device)
    if mesh.rank == 1:
        poison_the_next_gradient(trainer)
    before = held_pieces(trainer, trainer.state()["weight"])
    trainer.step(case.batch(mesh, 1))
    return before, held_pieces(trainer, trainer.state()["weight"])


def test_a_nan_on_one_stage_reaches_the_weights_of_none(pool, model_folder):
    ranks = pool.run(2, _state_around_a_poisoned_step, Case(model_folder("llama"), Layout(pp=2)))
    before, after = map(merge_pieces, zip(*ranks, strict=True))
    assert [name for name in before if not torch.equal(before[name], after[name])] == []


def one_shuffle_for_every_epoch():
    permute = samples.permute
    return patch.object(samples, "permute", lambda ids, count, seed, _epoch: permute(ids, count, seed, 0))


def test_the_same_shuffle_in_every_epoch_is_an_error_and_a_new_one_is_announced(new_run):
    with pytest.raises(RunError, match="Step 9 begins epoch 2 in the same order"):
        new_run().attempt(plant=one_shuffle_for_every_epoch)
    assert new_run().attempt().events("epoch") == ["Step 9 begins epoch 2: the data is seen again, in a new order."]


def edit_manifest(run, edit):
    path = run.path / "checkpoints/step-00000004/manifest.json"
    content = json.loads(path.read_text())
    del content["checksum"]
    edit(content)
    path.write_bytes(seal(content))


def test_a_checkpoint_without_the_data_position(new_run):
    run = new_run().attempt(stop_at=4)
    edit_manifest(run, lambda content: content["state"]["data"].update(position=0))
    with pytest.raises(RunError, match="resumes the data at sample 0, and the run had come to 32"):
        run.attempt()
    edit_manifest(run, lambda content: content["state"]["data"].pop("position"))
    with pytest.raises(InputError, match=r"state\.data\.position"):
        run.attempt()


def load_only_the_weights():
    return patch.object(Trainer, "load_state", lambda self, read: self.parameters.load(lambda *at: read("weight", *at)))


def test_a_checkpoint_without_the_optimizer(new_run):
    run = new_run("layout.dp=2").attempt(stop_at=4)
    with pytest.raises(RunError, match="moments are all zero after resuming step 4"):
        run.attempt(plant=load_only_the_weights)
    edit_manifest(run, lambda content: content.update(kinds=["weight"]))
    with pytest.raises(InputError, match="kinds"):
        run.attempt()


def dawdle(_trainer):
    time.sleep(0.15)


def test_a_slow_rank_is_named_and_the_ranks_that_wait_for_it_are_not(new_run):
    run = new_run("layout.tp=2 layout.dp=2").attempt(plant=Before(dawdle, 3, range(99)))
    (straggler,) = run.events("straggler")
    assert straggler.startswith("In steps 2 to 9, rank 3 took")
    assert straggler in run.events("low_mfu")[0]


@contextmanager
def slow_storage_on_rank_1():
    """Slower than a step, or reading ahead would hide it."""
    read = samples.Samples.read
    with patch.object(samples.Samples, "read", lambda *args: (time.sleep(0.5 * dist.get_rank()), read(*args))[1]):
        yield


@pytest.mark.slow
def test_a_slow_loader_is_no_straggler(new_run):
    run = new_run("layout.dp=2").attempt(plant=slow_storage_on_rank_1)
    assert run.events("slow_loader")[0].startswith("In steps 2 to 9, rank 1 waited")
    assert run.events("straggler") == []


def test_a_run_that_slows_down_is_held_to_its_own_beginning(new_run):
    run = new_run("train.steps=18").attempt(plant=Before(dawdle, 0, range(10, 99)))
    (sag,) = run.events("slowdown") + run.events("crowded")
    assert sag.startswith("In steps 10 to 17 a step took")


def scramble_the_output_layer(trainer):
    trainer.parameters.buckets[-1].master.mul_(30)


def test_a_spike_is_told_with_its_step(new_run):
    (spike,) = (
        new_run("train.steps=26").attempt(plant=Before(scramble_the_output_layer, 0, range(24, 25))).events("spike")
    )
    assert spike.startswith("The loss of step 24 is")


@pytest.mark.parametrize(
    ("ending", "expected"), [({"stop_at": 8}, "before the resume"), ({"die_at": 11}, "before the restart")]
)
def test_a_jump_after_a_resume(new_run, ending, expected):
    run = new_run().attempt(**ending).attempt(plant=Before(scramble_the_output_layer, 0, range(9, 10)))
    assert expected in run.events("resume_jump")[0]


def test_pretrained_weights_that_know_nothing(new_run):
    (warning,) = new_run("model.init=pretrained train.steps=1").attempt().events("pretrained_loss")
    assert "random weights would give 4.615" in warning


class _HostReads(TorchDispatchMode):
    """The operations that make the host wait for a GPU."""

    seen = ()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.__name__.split(".")[0] in ("_local_scalar_dense", "nonzero", "equal", "is_nonzero", "masked_select"):
            self.seen += (func.__name__,)
        return func(*args, **(kwargs or {}))


@contextmanager
def forbid_host_reads_before_the_roll_call():
    step, gather_step_reports, reads = Trainer.step, loop.gather_step_reports, _HostReads()

    def watched_step(*args):
        reads.__enter__()
        return step(*args)

    def checked_roll_call(*args):
        reads.__exit__(None, None, None)
        if reads.seen:
            raise RunError(f"the host read {reads.seen}")
        return gather_step_reports(*args)

    with patch.object(Trainer, "step", watched_step), patch.object(loop, "gather_step_reports", checked_roll_call):
        yield


def read_a_number(trainer):
    trainer.parameters.buckets[0].master[0].item()


@contextmanager
def forbid_and_then_read():
    with Before(read_a_number, 0, range(9))(), forbid_host_reads_before_the_roll_call():
        yield


def test_no_watcher_makes_the_host_wait_inside_a_step(new_run):
    with pytest.raises(RunError, match="_local_scalar_dense"):
        new_run().attempt(plant=forbid_and_then_read)
    run = new_run("layout.tp=2 layout.dp=2 layout.zero=0 model.dropout=0.1 train.steps=3")
    assert run.attempt(plant=forbid_host_reads_before_the_roll_call).column("step") == [1, 2, 3]


def test_a_trace_of_chosen_steps_from_each_stage(new_run):
    run = new_run("layout.pp=2 layout.dp=2 run.profile_steps=2 train.steps=3 layout.order=tp,cp,pp,dp").attempt()
    traces = sorted((run.path / "traces").iterdir())
    assert [path.name for path in traces] == ["step-2-rank-0.json", "step-2-rank-1.json"]
    assert "aten::mm" in {event["name"] for event in json.loads(traces[1].read_text())["traceEvents"]}


HEALTHY = [
    f"{degrees} {options}"
    for degrees in (
        "dp=2",
        "tp=2 pp=2 micro_batch=2 schedule=gpipe",
        "cp=2 dp=2 micro_batch=4",
        "pp=2 micro_batch=2 schedule=1f1b",
        "tp=3",
    )
    for options in ("zero=0", "zero=1 recompute=selective", "zero=2 sequence_parallel=false", "zero=3")
]


@pytest.mark.parametrize("layout", first_tier(HEALTHY, every=20))
def test_a_healthy_run_raises_no_alarm(new_run, layout):
    number = HEALTHY.index(layout)
    extras = f"train.precision={'bf16' if number % 3 else 'fp32'} train.seed={number} model.dropout={number % 2 / 10}"
    run = new_run(*(f"layout.{key}" for key in layout.split()), extras, "train.steps=26 optimizer.lr=3e-3")
    events = read_lines(run.attempt(stop_at=6).attempt().path / "events.jsonl")
    assert [event["message"] for event in events if event["severity"] != "info"] == []
    assert len(run.events("verdict")) == 1
