"""`data.document_mask` in a whole run, and in `verify`."""

import pytest
import torch

from meshwright import RunConfig
from meshwright.parallel.masks import DocumentFinder
from meshwright.planner.flops import flops_per_token
from tests.support.attempts import Run, local_job
from tests.support.oracle import load_model, split_documents, summed_loss
from tests.support.program import read_lines, save_tokens
from tests.trainer.test_verification import verdict_of
from tests.watch.test_planted import forbid_host_reads_before_the_roll_call

END, BATCH = 3, 4


@pytest.fixture(scope="module")
def settings(model_folder, tmp_path_factory):
    data = save_tokens(tmp_path_factory.mktemp("data") / "tokens.npy", 4000, vocab=10)
    model = f"model.source={model_folder('llama', num_hidden_layers=2)}"
    sizes = ["data.seq_len=24", f"train.global_batch={BATCH}", "layout.cp=2", "layout.pp=2", "layout.micro_batch=2"]
    return [model, f"data.train={data}", *sizes, "data.document_mask=true", f"data.end_id={END}"]


@pytest.fixture(scope="module")
def job(settings):
    return local_job(RunConfig.load(None, *settings))


@pytest.fixture(scope="module")
def first_batch(job):
    ids = torch.from_numpy(job.samples.read(range(BATCH)))
    return ids[:, :-1], ids[:, 1:]


@pytest.fixture(scope="module")
def first_loss(job, first_batch):
    return summed_loss(load_model(job.source.folder), *first_batch, END).item() / first_batch[0].numel()


def test_a_run_masks_without_a_host_read_and_counts_the_attention_that_is_left(
    pool, settings, job, first_batch, first_loss, tmp_path
):
    run = Run(pool, tmp_path, *settings, "train.steps=10").attempt(plant=forbid_host_reads_before_the_roll_call)
    first = read_lines(tmp_path / "metrics.jsonl")[0]
    assert first["loss"] == pytest.approx(first_loss, rel=1e-6)
    lengths = [tokens.shape[1] for tokens, _ in split_documents(*first_batch, END)]
    keys_per_query, model = sum(n * (n + 1) / 2 for n in lengths) / sum(lengths), job.source.spec
    left = flops_per_token(model, 0) + 12 * model.layers * model.heads * model.head_dim * keys_per_query
    assert first["mfu_causal"] / first["mfu"] == pytest.approx(left / flops_per_token(model, 24), rel=0.01)
    assert len(run.events("verdict") + run.events("low_mfu")) == 1


@pytest.mark.slow
def test_verify_compares_masked_steps(pool, job, first_loss):
    verdict = verdict_of(pool, job)
    assert verdict.cause is None
    assert list(verdict.rows[0][1:3]) == pytest.approx([first_loss] * 2, rel=1e-6)


def no_mask_between_ranks(*_):
    return None


@pytest.mark.slow
def test_verify_finds_a_ring_that_forgets_the_mask(pool, job):
    assert verdict_of(pool, job, (DocumentFinder, "_other_block", no_mask_between_ranks)).differing
