"""What a run makes of its data settings, at its start and when it is resumed."""

import numpy as np
import pytest

from meshwright import InputError, RunConfig
from meshwright.data.prepare.destination import prepare_folder
from tests.support.attempts import Run, local_job
from tests.support.program import save_tokens


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    save_tokens(folder / "web.npy", 8 * 60 + 1, vocab=100)
    save_tokens(folder / "code.npy", 8 * 4 + 1, vocab=50)
    (folder / "notes.txt").write_text("some words " * 20)
    return folder


@pytest.fixture(autouse=True)
def in_the_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)


@pytest.fixture
def usual(model_folder):
    model = model_folder("llama", num_hidden_layers=1, vocab_size=300)
    return [f"model.source={model}", "data.train=web.npy:3,code.npy:1", "data.seq_len=8", "data.cache_dir=cache"]


@pytest.fixture
def new_run(pool, usual, tmp_path_factory):
    return lambda *more: Run(pool, tmp_path_factory.mktemp("run"), *usual, "train.steps=5", *more)


@pytest.fixture
def job(usual):
    return lambda *more: local_job(RunConfig.load(None, *usual, *more))


def test_a_mixture_tells_its_epochs_and_resumes_on_another_layout(new_run, folder):
    whole = new_run().attempt()
    assert whole.events("data") == [
        "web.npy: 75% of the samples, 0.5 epochs of 481 tokens.",
        "code.npy: 25% of the samples, 2.5 epochs of 33 tokens.",
    ]
    assert [note.partition(":")[0] for note in whole.events("epoch")] == [
        "Step 3 begins epoch 2 of code.npy",
        "Step 5 begins epoch 3 of code.npy",
    ]
    assert RunConfig.load(whole.path / "run.toml").data.train == ((f"{folder}/web.npy", 3), (f"{folder}/code.npy", 1))
    broken = new_run().attempt(stop_at=2).attempt("layout.dp=2", "data.train=code.npy:25%,web.npy:75%")
    assert broken.column("batch_digest") == whole.column("batch_digest")


def test_a_resume_notices_other_weights_sources_and_masks(new_run):
    run = new_run("data.end_id=7").attempt(stop_at=2)
    for change, message in {
        "data.train=web.npy:1,code.npy:3": r"data\.proportions: (3:1 -> 1:3|1:3 -> 3:1)",
        "data.train=web.npy": r"data\.fingerprint",
        "data.document_mask=true": r"data\.document_mask: False -> True; data\.end_id: None -> 7",
    }.items():
        with pytest.raises(InputError, match=rf"{message}.*data\.allow_change=true"):
            run.attempt(change)
    run.attempt("data.document_mask=true", "data.allow_change=true")
    assert "web.npy goes on with unseen samples" in run.events("data_changed")[0]
    assert run.column("batch_digest") == new_run().attempt().column("batch_digest")


def test_warns_of_data_that_will_not_do_what_was_meant(new_run):
    run = new_run("data.train=web.npy:1000,code.npy:1", "data.validation=code.npy", "train.steps=1")
    notes = "\n".join(run.attempt("data.document_mask=true", "data.end_id=99").events("data"))
    assert "0 epochs of 33 tokens. The run ends before its first turn" in notes
    assert "99 is not among the first 33 tokens of code.npy" in notes
    assert "validation data code.npy is also trained on" in notes


def test_warns_of_a_file_that_is_trained_on_twice_or_held_out_in_vain(new_run, tmp_path):
    (corpus := tmp_path / "corpus").mkdir()
    for name in ("a", "held-out"):
        (corpus / f"{name}.txt").write_text(name * 500)
    (corpus / "latest.txt").symlink_to("a.txt")
    words = f"data.train={corpus}", f"data.validation={corpus}/held-out.txt", "model.source=tiny", "train.steps=1"
    notes = "\n".join(new_run(*words).attempt().events("data"))
    assert f"read more than once, by name, through a link or compressed, such as {corpus}/a.txt" in notes
    assert "held-out.txt is also trained on" in notes


def test_warns_of_ids_that_the_tokenizer_cannot_have_made(new_run):
    np.save("wide.npy", np.arange(280))
    run = new_run("data.train=wide.npy", "data.tokenizer=bytes", "train.steps=1").attempt()
    assert "has the id 279, and the tokenizer bytes has only 257" in run.events("data")[1]


def test_sources_share_one_tokenizer_and_the_text_field_reaches_them(new_run, job, folder):
    (folder / "a.jsonl").write_text('{"body": "' + "x" * 99 + '"}')
    assert job("data.train=a.jsonl", "data.text_field=body").samples.tokens == 100
    with pytest.raises(InputError, match="no field 'text'"):
        job("data.train=a.jsonl")
    manifest = prepare_folder(["notes.txt"], "bytes", "text", folder / "foreign")
    (folder / "foreign/manifest.json").write_text(manifest.model_dump_json().replace('"bytes"', '"other"'))
    with pytest.raises(InputError, match="foreign was prepared with another tokenizer"):
        job("data.train=notes.txt", "data.validation=foreign")
    assert "will have no tokenizer" in new_run("data.train=foreign", "train.steps=1").attempt().events("data")[1]


def test_the_end_token(job):
    assert job().end_id is None
    assert job("data.end_id=7").end_id == job("data.end_id=7", "data.tokenizer=bytes").end_id == 7
    assert job("data.tokenizer=bytes").end_id == job("data.train=notes.txt").end_id == 256
    assert job("model.source=tiny").end_id == 256


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("data.document_mask=true", r"bare ids\. Set data\.tokenizer .* or data\.end_id"),
        ("data.end_id=300", "outside the model's vocabulary"),
        ("data.validation=code.npy data.seq_len=40 data.train=web.npy", "code.npy is too little data"),
        ("data.train=web.npy,big.npy", r"id 300 at position 300 of .*big\.npy"),
        ("data.validation=big.npy", r"id 300 at position 300 of .*big\.npy"),
    ],
)
def test_refusals(job, settings, message):
    np.save("big.npy", np.arange(301))
    with pytest.raises(InputError, match=message):
        job(*settings.split())


def test_validation_samples_do_not_depend_on_the_seed(job):
    one, other = (job("data.validation=notes.txt:1,code.npy:1", f"train.seed={seed}") for seed in (1, 2))
    assert np.array_equal(one.validation.read(range(8)), other.validation.read(range(8)))
    assert not np.array_equal(one.samples.read(range(8)), other.samples.read(range(8)))
