"""The loss and the gradients of packed conversations, against transformers on each conversation alone."""

import shutil
from dataclasses import dataclass

import pytest
import torch

from meshwright import RunConfig
from meshwright.spec.layout import Layout
from meshwright.spec.params import even_share
from meshwright.trainer.batch import Batch, cut_rows, read_batch
from tests.support.attempts import local_job
from tests.support.cases import Case, assert_close_by_norm, assert_near_oracle, observe
from tests.support.chat import FAMILIES, REAL, VOCAB, download, expected, random_chats, save_records, save_tokenizer
from tests.support.tiers import first_tier
from tests.support.zoo import save_small_model

BATCH = 4
LAYOUTS = {
    "tp": Layout(tp=2, sequence_parallel=False, micro_batch=2),
    "cp": Layout(cp=2, micro_batch=2),
    "pp": Layout(pp=2),
    "dp": Layout(dp=2, zero=3),
}


@dataclass
class Packed(Case):
    """It reads the job's first batch. Of that, the `silenced` rows lose their counted tokens."""

    samples: object = None
    silenced: tuple = ()

    def batch(self, mesh, step):
        if not self.silenced:
            return read_batch(mesh, self.samples, range(BATCH), step)[0]
        whole, own = self.samples.read_rows(range(BATCH)), even_share(BATCH, self.layout.dp, mesh.dp_index)
        whole.counted[list(self.silenced)] = False
        rows = whole._make(part[own] for part in whole)
        return Batch(step, cut_rows(mesh, rows, own, step), int(whole.counted.sum()))


def compare(pool, tmp_path, folder, family, layout, implementation="auto", silenced=()):
    """Returns what the layout gave, what the conversations give alone, and the job."""
    records, seq_len = random_chats(16), 160 if family else 256
    settings = [f"model.source={folder}", f"data.train={save_records(tmp_path / 'chat.jsonl', records)}"]
    settings += [f"data.seq_len={seq_len}", f"train.global_batch={BATCH}", f"model.implementation={implementation}"]
    job = local_job(RunConfig.load(None, *settings, f"run.dir={tmp_path / 'run'}"))
    [source], alone = job.samples.sources, expected(folder, records, family)
    samples = [sample for row, sample in enumerate(source.ids(range(BATCH))) if row not in silenced]
    parts = []
    for number, _, _ in (each for sample in samples for each in source.corpus.packing.contents(sample)):
        ids, mask = (torch.tensor([each]) for each in alone[number])
        parts.append((ids[:, :-1], ids.masked_fill(mask == 0, -100)[:, 1:]))
    assert len(parts) > len(samples) or not job.samples.has_boundaries
    shape = [[(torch.zeros(BATCH, seq_len), None)]]
    model = {"implementation": implementation}
    case = Packed(folder, layout, shape, model=model, spec=job.source.spec, samples=job.samples, silenced=silenced)
    return observe(pool, case), Case(folder, layout, [parts]).expected(), job


def assert_equal(observed, alone):
    assert observed.losses == pytest.approx(alone.losses, rel=1e-5)
    assert_close_by_norm(observed.tensors["grad"], alone.grads)


@pytest.mark.parametrize(
    ("family", "axis", "implementation"),
    first_tier([(f, axis, kind) for kind in ("auto", "transformers") for f in FAMILIES for axis in LAYOUTS], every=7),
)
def test_sft_6_and_9_packed_equals_each_conversation_alone(pool, chat_model, tmp_path, family, axis, implementation):
    observed, alone, job = compare(pool, tmp_path, chat_model(family), family, LAYOUTS[axis], implementation)
    assert job.source.is_wrapped == (implementation == "transformers")
    assert_equal(observed, alone)


@pytest.mark.parametrize(
    ("axis", "implementation"),
    first_tier([(axis, kind) for kind in ("auto", "transformers") for axis in reversed(LAYOUTS)], every=8),
)
def test_sft_8_a_rank_and_a_micro_batch_with_no_counted_token(pool, chat_model, tmp_path, axis, implementation):
    silenced = (0, 1, 3) if axis == "dp" else (0, 1)
    assert_equal(*compare(pool, tmp_path, chat_model("gemma"), "gemma", LAYOUTS[axis], implementation, silenced)[:2])


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize("axis", LAYOUTS)
@pytest.mark.parametrize("name", REAL)
def test_real_templates(pool, model_folder, tmp_path, name, axis):
    folder = shutil.copytree(model_folder("llama", num_hidden_layers=2, vocab_size=49_155), tmp_path / "model")
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(download(name) / file, folder)
    assert_equal(*compare(pool, tmp_path, folder, None, LAYOUTS[axis])[:2])


@pytest.mark.slow
def test_sft_9_a_recurrent_model_gets_one_conversation_to_a_sample(pool, tmp_path):
    folder = save_tokenizer(save_small_model("mamba", tmp_path / "model", vocab_size=VOCAB), "qwen3")
    observed, alone, job = compare(pool, tmp_path, folder, "qwen3", Layout(dp=2))
    assert (job.samples.has_boundaries, job.samples.per_epoch) == (False, job.corpora[0].packing.conversations)
    assert_equal(observed, alone)


@pytest.mark.slow
def test_a_mixture_of_experts(pool, mixture, tmp_path):
    folder = save_tokenizer(shutil.copytree(mixture("granite-moe", vocab_size=VOCAB), tmp_path / "model"), "llama3")
    assert_near_oracle(*compare(pool, tmp_path, folder, "llama3", Layout(dp=2, ep=2))[:2])
