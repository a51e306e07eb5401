"""Whole runs on conversations: mixtures, validation, resuming, the export and `meshwright batch`."""

import json
import re
import shutil
from datetime import date
from unittest.mock import patch

import pytest
import torch
from typer.testing import CliRunner

from meshwright import InputError, RunConfig
from meshwright.cli.app import app
from meshwright.data.prepare.destination import prepare_folder
from meshwright.runlog.folder import RunFolder
from meshwright.trainer import job_chat
from meshwright.trainer.replay import replay_batch
from tests.support import program
from tests.support.attempts import Run, local_job, numbers
from tests.support.chat import REAL, chat, download, expected, random_chats, save_records, save_tokenizer, template
from tests.support.oracle import load_model, summed_loss
from tests.support.program import ROOT, read_lines
from tests.trainer.test_verification import verdict_of
from tests.watch.test_planted import forbid_host_reads_before_the_roll_call

SEQ_LEN, BATCH = 128, 4


@pytest.fixture
def make_run(pool, chat_model, tmp_path):
    def make(records, *settings, family="qwen3", name="run", length="train.steps=2"):
        data = f"data.train={save_records(tmp_path / 'chat.jsonl', records)}"
        sizes = f"data.seq_len={SEQ_LEN}", f"train.global_batch={BATCH}", length, "layout.dp=2"
        return Run(pool, tmp_path / name, f"model.source={chat_model(family)}", data, *sizes, *settings)

    return make


def job_of(run, *changes):
    return local_job(RunConfig.load(None, *run.settings, *changes))


def loss_alone(folder, sequences, end_id=None):
    """The sum and the count, over pairs of ids and mask."""
    model, pairs = load_model(folder), [[torch.tensor([each]) for each in pair] for pair in sequences]
    total = sum(summed_loss(model, x[:, :-1], x.masked_fill(mask == 0, -100)[:, 1:], end_id) for x, mask in pairs)
    return float(total.detach()), sum(int(mask.sum()) for _, mask in pairs)


@pytest.mark.parametrize("masks_documents", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_chat_and_text_share_a_batch_and_a_validation(make_run, chat_model, tmp_path, masks_documents):
    records, held_out, folder = random_chats(30), random_chats(7, seed=1), chat_model("qwen3")
    text = save_records(tmp_path / "text.jsonl", [{"text": f"the mesh has {n} ranks, so why? " * 2} for n in range(40)])
    validation = save_records(tmp_path / "held-out.jsonl", held_out)
    run = make_run(
        records,
        f"data.train={tmp_path / 'chat.jsonl'}:3,{text}:1",
        f"data.validation={validation}",
        f"data.document_mask={masks_documents}",
        "data.seq_len=256",
    ).attempt(plant=forbid_host_reads_before_the_roll_call, stop_at=1)
    run.attempt()
    first, last = read_lines(run.path / "metrics.jsonl")
    samples, alone = replay_batch(RunFolder(run.path), 1).samples, expected(folder, records, "qwen3")
    [plain] = [sample for sample in samples if not sample.conversations]
    assert plain.loss_mask == [0] + [1] * 256
    packed = {
        c.number: (s.tokens[c.start : c.stop], s.loss_mask[c.start : c.stop]) for s in samples for c in s.conversations
    }
    assert packed == {number: alone[number - 1] for number in packed}
    of_text = loss_alone(folder, [(plain.tokens, plain.loss_mask)], 7 if masks_documents else None)
    total, count = map(sum, zip(of_text, loss_alone(folder, packed.values()), strict=True))
    assert (first["loss"], first["counted_tokens"]) == (pytest.approx(total / count, rel=1e-6), count)
    assert first["tokens_per_s"] * first["step_time_s"] == pytest.approx(BATCH * 256)
    assert first["mfu_causal"] < first["mfu"]
    total, count = loss_alone(run.path / "model", expected(folder, held_out, "qwen3"))
    assert [last["val_loss"], *last["val_loss_by_source"].values()] == pytest.approx([total / count] * 2, rel=1e-6)


@pytest.mark.parametrize("rule", ["drop", "cut"])
def test_sft_4_what_is_too_long_is_counted_aloud_and_a_cut_answer_keeps_its_mask(make_run, chat_model, rule):
    records = [*(chat(f"Q{n}", "A") for n in range(4)), chat("Q", "long " * 200), chat("long " * 200, "A")]
    run = make_run(records, f"data.too_long={rule}", "train.steps=1").attempt()
    alone = expected(chat_model("qwen3"), records, "qwen3")
    kept = [(ids[: SEQ_LEN + 1], mask[: SEQ_LEN + 1]) for ids, mask in alone[: 5 if rule == "cut" else 4]]
    total, count = loss_alone(chat_model("qwen3"), kept)
    assert (run.column("loss"), run.column("counted_tokens")) == ([pytest.approx(total / count, rel=1e-6)], [count])
    [warning] = [message for message in run.events("data") if "too long" in message]
    assert "2 of 6 conversations are too long for data.seq_len=128" in warning
    assert ("1 are cut, and 1 are left out" if rule == "cut" else "2 are left out") in warning
    assert f"loses {sum(sum(mask) for _, mask in alone) - count:,} of the assistant's" in warning


def test_sft_5_the_end_token_counts_where_it_also_pads(make_run):
    job = job_of(make_run([chat("Q", "A")] * 5))
    rows, end = job.samples.read_rows(range(BATCH)), job.tokenizer.pad_id
    assert (rows.tokens[:, -1] == end).all()
    assert (rows.counted & (rows.tokens == end)).sum() == 5


def test_a_small_file_is_spread_over_one_batch_and_a_smaller_one_is_repeated(make_run):
    samples = job_of(make_run([chat(f"Q{n}", "A") for n in range(6)], "data.seq_len=256")).samples
    assert samples.per_epoch == BATCH
    run = make_run([chat("Q", "A"), chat("R", "B"), chat("S", "C")]).attempt()
    assert any("fewer conversations than train.global_batch=4" in message for message in run.events("data"))
    numbers = [c.number for sample in replay_batch(RunFolder(run.path), 1).samples for c in sample.conversations]
    assert (sorted(numbers[:3]), len(numbers)) == ([1, 2, 3], 4)


def on_day(day):
    return patch.object(job_chat, "date", wraps=date, **{"today.return_value": date(2020, 1, day)})


def test_a_run_resumes_exactly_on_another_day_and_notices_other_rules(make_run, tmp_path):
    (own := tmp_path / "own.jinja").write_text("{{ strftime_now('%B %d') }}" + template("gemma"))
    settings = f"data.chat_template={own}", "train.steps=6", f"data.cache_dir={tmp_path / 'cache'}"
    with on_day(1):
        whole = make_run(random_chats(30), *settings, name="whole").attempt()
        run = make_run(random_chats(30), *settings).attempt(stop_at=2)
        unsaved = make_run(random_chats(30), *settings, name="unsaved").attempt(die_at=2)
    shutil.rmtree(tmp_path / "cache")
    with on_day(2):
        for change in (
            "data.too_long=cut",
            f"data.chat_template={run.settings[0].partition('=')[2]}/tokenizer_config.json",
        ):
            with pytest.raises(InputError, match="was trained on other data"):
                run.attempt(change)
        assert numbers(run.attempt().path) == numbers(whole.path)
        assert job_of(unsaved).samples.fingerprint == job_of(run).samples.fingerprint
        assert job_of(make_run(random_chats(30), *settings, name="new")).corpora[0].chat.today == date(2020, 1, 2)
        own.unlink()
        assert replay_batch(RunFolder(run.path), 4).samples[0].text.startswith("January 01<s>")


def test_after_another_seed_the_epoch_goes_on_with_the_samples_not_yet_seen(make_run):
    run = make_run(random_chats(40), "train.steps=3").attempt(stop_at=1)
    run.attempt("train.seed=1", "data.allow_change=true")
    samples = [sample for step in (1, 2, 3) for sample in replay_batch(RunFolder(run.path), step).samples]
    assert len({sample.position for sample in samples}) == 3 * BATCH <= job_of(run).samples.per_epoch


@pytest.mark.parametrize("is_prepared", [False, True])
def test_the_export_has_the_template_and_stops_where_a_turn_ends(make_run, chat_model, tmp_path, is_prepared):
    import transformers

    (own := tmp_path / "own.jinja").write_text(template("gemma"))
    run, change = make_run(records := random_chats(8), family="llama3"), f"data.chat_template={own}"
    if is_prepared:
        prepare_folder(
            [str(tmp_path / "chat.jsonl")], str(chat_model("llama3")), "text", tmp_path / "out", None, str(own)
        )
        assert (
            job_of(run, change).samples.fingerprint == job_of(run, f"data.train={tmp_path / 'out'}").samples.fingerprint
        )
        with pytest.raises(InputError, match="have another chat template"):
            job_of(run, f"data.train={tmp_path / 'out'}", f"data.validation={tmp_path / 'chat.jsonl'}")
    run.attempt(f"data.train={tmp_path / 'out'}" if is_prepared else change)
    assert expected(run.path / "model", records, "gemma") == expected(chat_model("gemma"), records, "gemma")
    end = transformers.AutoTokenizer.from_pretrained(run.path / "model").convert_tokens_to_ids("<end_turn>")
    assert transformers.GenerationConfig.from_pretrained(run.path / "model").eos_token_id == [2, end]
    assert "stops on that too" in run.events("tokenizer")[0]


def test_batch_shows_the_mask_and_keeps_a_users_text_from_the_terminal(make_run):
    run = make_run([chat(f"[red]Q{n}\x1b[2J", f"A{n}\n  + B") for n in range(4)], family="gemma").attempt()
    shown = CliRunner().invoke(app, ["batch", str(run.path), "1"]).stdout
    assert "\x1b" not in shown
    lines = shown.partition("Conversation 3:\n")[2].splitlines()[:5]
    assert lines[1].startswith("  | [red]Q2")
    assert lines[2:] == ["  | <turn>model", "  + A2", "  +   + B<end_turn>"]
    found = json.loads(CliRunner().invoke(app, ["batch", str(run.path), "1", "--json"]).stdout)
    assert sum(sum(sample["loss_mask"]) for sample in found["samples"]) == run.column("counted_tokens")[0]


def test_settings_without_effect_are_refused_or_warned_of(make_run, tmp_path):
    run = make_run([{"text": "the mesh " * 900}])
    for setting in (f"chat_template={tmp_path / 'chat.jsonl'}", "too_long=cut", "ignore_fields=name"):
        with pytest.raises(InputError, match=rf"data\.{setting.partition('=')[0]} has no effect"):
            job_of(run, f"data.{setting}")
    run = make_run(random_chats(8))
    with pytest.raises(InputError, match=r"None of the 8 conversation\(s\) .* fits data.seq_len=4"):
        job_of(run, "data.seq_len=4")
    corpora = job_of(run).corpora
    with pytest.raises(InputError, match=r"train\.cuda_graphs cannot work with the conversations"):
        job_chat.check_chat_settings(RunConfig(train={"cuda_graphs": True}), corpora, corpora)
    run.attempt("data.document_mask=true", "data.text_field=promt")
    assert sum("has no effect" in message for message in run.events("data")) == 2


@pytest.mark.slow
def test_verify_compares_a_step_on_conversations(pool, make_run):
    run = make_run(random_chats(30), "layout.dp=1", "layout.cp=2")
    verdict = verdict_of(pool, job_of(run))
    assert verdict.cause is None
    assert list(verdict.rows[0][1:3]) == pytest.approx([run.attempt().column("loss")[0]] * 2, rel=1e-6)


def test_a_run_resumes_and_exports_with_its_own_copy_of_the_template(make_run, chat_model, tmp_path):
    folder = save_tokenizer(tmp_path / "tokenizer", "gemma", chat_template=template("gemma").replace("\n", "\r\n"))
    settings = f"data.tokenizer={folder}", "train.steps=3"
    whole = make_run(records := random_chats(30), *settings, name="whole").attempt()
    run = make_run(records, *settings).attempt(stop_at=1)
    shutil.rmtree(folder)
    assert numbers(run.attempt().path) == numbers(whole.path)
    assert CliRunner().invoke(app, ["export", str(run.path), str(tmp_path / "out")]).exit_code == 0
    assert expected(tmp_path / "out", records, "gemma") == expected(chat_model("gemma"), records, "gemma")


def test_conversations_may_join_the_validation_of_a_run_on_text(make_run, tmp_path):
    run = make_run([{"text": "the mesh " * 900}]).attempt(stop_at=1)
    run.attempt(f"data.validation={save_records(tmp_path / 'held-out.jsonl', random_chats(9))}")
    assert (run.events("data_changed"), len(run.events("validation"))) == ([], 1)


def test_epochs_and_a_growing_batch_see_each_conversation_equally_often(make_run):
    run = make_run(
        [chat(f"Q{n}", "A") for n in range(8)], "train.batch_ramp=2:2", "layout.micro_batch=1", length="train.epochs=2"
    )
    steps = [replay_batch(RunFolder(run.path), step).samples for step in run.attempt().column("step")]
    assert [len(samples) for samples in steps] == [2, 2, 4]
    seen = [conversation.number for samples in steps for sample in samples for conversation in sample.conversations]
    assert sorted(seen) == sorted([*range(1, 9)] * 2)


@pytest.mark.hub
@pytest.mark.slow
def test_the_recipe_teaches_its_answers_and_the_model_stops_by_itself(tmp_path):
    import transformers

    download(REAL[0], "model.safetensors")
    command = re.search(r"meshwright (train .*)", (ROOT / "examples/chat.toml").read_text())[1]
    program.run(*program.MESHWRIGHT, *command.split(), f"run.dir={tmp_path}", cwd=ROOT)
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(tmp_path / "model"), load_model(tmp_path / "model")
    question, answer = read_lines(ROOT / "examples/chat.jsonl")[0]["messages"]
    prompt = tokenizer.apply_chat_template([question], add_generation_prompt=True, return_tensors="pt")
    said = model.generate(**prompt, max_new_tokens=40)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(said) == f"{answer['content']}<|im_end|>"


@pytest.mark.hub
@pytest.mark.slow
def test_a_run_keeps_transformers_splitting_of_its_conversations_when_that_is_gone(make_run, model_folder):
    records = [chat(f"Steps {number}?", "These:\n\n1. Mix  2 eggs.") for number in range(4)]
    model = f"model.source={model_folder('llama', num_hidden_layers=1, vocab_size=49_152)}"
    run = make_run(records, model, f"data.tokenizer={download(REAL[0])}", "train.compile=false").attempt()
    assert any("split into words as transformers splits it" in message for message in run.events("data"))
    assert not any("otherwise" in message for message in run.events("tokenizer"))
    with patch("meshwright.data.tokenize.auto.splitting", return_value={}):
        samples = replay_batch(RunFolder(run.path), 1).samples
    assert sorted(sample.tokens for sample in samples) == sorted(ids for ids, _ in expected(download(REAL[0]), records))
