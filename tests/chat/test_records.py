"""The forms and the files that conversations come in, and `prepare`."""

import csv
import gzip
import json
from datetime import date
from unittest.mock import patch

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from typer.testing import CliRunner

from meshwright import InputError
from meshwright.cli.app import app
from meshwright.data.chat.encoder import ChatEncoder
from meshwright.data.corpus import open_corpus
from meshwright.data.prepare import encode, preparing
from meshwright.data.prepare.destination import prepare_folder
from meshwright.data.tokenize.loading import load_tokenizer
from tests.support.chat import CALL, TOOLS, chat, expected, random_chats, save_records, template

SYSTEM, QUESTION, ANSWER = ({"role": role, "content": role[:3]} for role in ("system", "user", "assistant"))
CALLING = {"role": "assistant", "content": "", "tool_calls": [CALL]}
OTHER_CALL = CALLING | {"tool_calls": [{"type": "function", "function": {"name": "now", "arguments": {"zone": "Z"}}}]}
RECORDS = [*random_chats(3), chat("Q", CALLING, {"role": "tool", "content": "3"}, OTHER_CALL, tools=TOOLS)]


def shared(*turns, **fields):
    return {"conversations": [{"from": role, "value": value, "weight": None} for role, value in turns], **fields}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


@pytest.mark.parametrize(
    "record",
    [
        shared(("system", "sys"), ("human", "use"), ("gpt", "ass"), id=7),
        shared(("Human", "use"), ("GPT", "ass"), system="sys"),
        {"conversations": [SYSTEM, QUESTION, ANSWER], "tools": "[]"},
        {"prompt": "use", "completion": "ass", "system": "sys"},
        {"prompt": [SYSTEM, QUESTION], "completion": [ANSWER]},
        {"prompt": "use", "messages": [SYSTEM, QUESTION, ANSWER | {"tool_calls": None}], "text": None},
        {"messages": json.dumps([SYSTEM, QUESTION, ANSWER])},
        {"messages": [SYSTEM, QUESTION | {"content": parts("u", "se")}, ANSWER | {"content": parts("ass")}]},
    ],
)
def test_every_form_is_the_same_conversation(encoded, record):
    usual, other = encoded([{"messages": [SYSTEM, QUESTION, ANSWER]}, record])
    assert other == usual
    assert encoded([record]) == [usual]


def test_sharegpt_has_tools_and_calls_as_json_text(encoded):
    turns = ("human", "Q"), ("function_call", json.dumps(CALL["function"])), ("observation", "3"), ("gpt", "A")
    usual = chat("Q", CALLING, {"role": "tool", "content": "3"}, "A", tools=TOOLS)
    one, other = encoded([usual, shared(*turns, tools=json.dumps(TOOLS))])
    assert one == other


def test_a_template_that_takes_parts_is_given_them(encoded, tokenizers):
    records = [chat(parts("a ", " b"), parts("c ", " d"))]
    assert encoded(records, "gemma") == expected(tokenizers("gemma"), records, "gemma")


def table_of(records):
    return pyarrow.Table.from_struct_array(pyarrow.array(records))


def save_csv(path, records):
    with path.open("w", newline="") as file:
        rows = (
            [json.dumps(each["messages"]), json.dumps(each["tools"]) if "tools" in each else ""] for each in records
        )
        csv.writer(file).writerows([["messages", "tools"], *rows])


SAVERS = {
    "a.json": lambda path, records: path.write_text(json.dumps(records, indent=2), encoding="utf-16"),
    "a.jsonl.gz": lambda path, records: path.write_bytes(gzip.compress(save_records(path, records).read_bytes())),
    "a.data": save_records,
    "a.parquet": lambda path, records: pyarrow.parquet.write_table(table_of(records), path),
    "a.arrow": lambda path, records: pyarrow.feather.write_feather(table_of(records), path),
    "a.csv": save_csv,
}


@pytest.mark.parametrize("name", SAVERS)
def test_every_format_gives_the_same_without_the_nulls_of_its_structs(encoded, tmp_path, name):
    # A struct has one order of keys for all its rows, and some releases of pyarrow sort them.
    records = json.loads(json.dumps(RECORDS, sort_keys=True))
    SAVERS[name](tmp_path / name, records)
    assert encoded(tmp_path / name) == encoded(records)


def test_a_csv_of_prompts_keeps_numbers_as_they_are_written(encoded, tmp_path):
    (tmp_path / "a.csv").write_text("id,prompt,completion\n1,NA,007\n")
    assert encoded(tmp_path / "a.csv") == encoded([chat("NA", "007")])


@pytest.mark.parametrize(
    ("record", "problem"),
    [
        ({"text": "plain"}, "It has no `messages`.*source of its own"),
        ({"prompt": "Q", "completion": None}, "It has no `messages`"),
        ({"prompt": "Q", "completion": 4}, "`completion` must be a list of objects"),
        ({"prompt": "Q", "completion": ""}, "Its completion is empty"),
        (chat("Q", "A", {"role": "", "content": "Q"}), "Message 3 has no `role`"),
        ({"messages": "Hello"}, "`messages` holds text that is not JSON"),
        ({"messages": []}, "no turn of the assistant"),
        ({"messages": [{"content": "Q"}]}, "Message 1 has no `role`"),
        (chat("Q", None), "Message 2 has no `content`"),
        (chat("Q", 4), "content of message 2 is 4, not text"),
        (chat([{"type": "image"}], "A"), "Message 1 has a part that is not"),
        (chat("Q", "A", "Q", {"role": "asistant", "content": "A"}), "Message 4 has the role 'asistant'"),
        (chat("Q", "\ud83d"), "half of a surrogate pair"),
        (shared(("human", "Q"), ("function_call", "{}")), "Message 2 is a function_call"),
        (chat(SYSTEM, QUESTION, ANSWER, system="other"), "both the field `system` and another"),
    ],
)
def test_a_bad_record_is_refused_with_its_line(open_chats, record, problem):
    with pytest.raises(InputError, match=rf"chat\.jsonl, line 2: .*{problem}"):
        open_chats([chat("Q", "A"), record])


def test_a_fault_in_the_first_record_is_named_too(open_chats, tmp_path):
    with pytest.raises(InputError, match=r"line 1: .*half of a surrogate pair"):
        open_chats([chat("Q", "\ud83d")])
    pyarrow.parquet.write_table(table_of([{"prompt": "Q", "completion": date(2020, 1, 1)}]), tmp_path / "a.parquet")
    with pytest.raises(InputError, match=r"a\.parquet, row 1: It holds a date"):
        open_chats(tmp_path / "a.parquet")


def test_a_record_with_a_text_is_still_text_and_the_run_says_so(open_chats, encoded):
    records = [chat("Q", "A", text="the mesh")]
    corpus = open_chats(records)
    assert (corpus.chat, corpus.manifest.version, corpus.tokens) == (None, 1, 4)
    assert "set data.text_field or --text-field to `messages`" in corpus.manifest.warnings[0]
    assert encoded(records, field="messages") == encoded([chat("Q", "A")])
    assert open_chats([{"prompt": "Q", "completion": "A"}], field="completion").chat is None
    with pytest.raises(InputError, match=r"line 2: there is no field 'text'.*source of its own"):
        open_chats([{"text": "plain"}, chat("Q", "A")])


def test_bytes_are_no_tokenizer_for_conversations(tmp_path):
    with pytest.raises(InputError, match="Conversations need a tokenizer with special tokens"):
        open_corpus(str(save_records(tmp_path / "a.jsonl", RECORDS)), lambda: load_tokenizer("bytes"), None)


def test_prepare_takes_a_template_and_keeps_the_mask(encoded, tokenizers, tmp_path):
    file, own = save_records(tmp_path / "a.jsonl", [chat("Q", "A", tools=TOOLS)]), tmp_path / "own.jinja"
    own.write_text(template("gemma"))
    words = ["prepare", str(file), f"--tokenizer={tokenizers('qwen3')}", f"--out={tmp_path / 'out'}"]
    said = CliRunner().invoke(app, [*words, f"--chat-template={own}", "--ignore-fields=name,tools"]).stdout
    assert "of 1 conversation(s)" in said
    assert encoded(tmp_path / "out") == encoded([chat("Q", "A")], "gemma")
    assert json.loads((tmp_path / "out/manifest.json").read_text())["version"] == 2
    assert "another tokenizer, end token, text field or chat template" in str(CliRunner().invoke(app, words).exception)
    with pytest.raises(InputError, match="would read without their loss mask"):
        encoded(tmp_path / "out/tokens-*.npy")
    (tmp_path / "out/turns-000000.npy").unlink()
    with pytest.raises(InputError, match=r"is damaged: its turns-\*\.npy"):
        encoded(tmp_path / "out")
    save_records(file, [{"text": "plain"}])
    with pytest.raises(InputError, match="--chat-template and --ignore-fields have no effect"):
        prepare_folder([str(file)], "bytes", "text", tmp_path / "text", chat_template=str(own))


def test_prepare_goes_on_after_an_interruption_on_another_day(tokenizers, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(encode, "_BATCH_PIECES", 4)
    file, own = save_records(tmp_path / "a.jsonl", random_chats(40)), tmp_path / "own.jinja"
    own.write_text("{{ strftime_now('%d') }}" + template("qwen3"))

    def prepare(out, day):
        with patch.object(preparing, "date", wraps=date, **{"today.return_value": date(2020, 1, day)}):
            prepare_folder([str(file)], str(tokenizers("qwen3")), "text", tmp_path / out, chat_template=str(own))
        return {path.name: path.read_bytes() for path in (tmp_path / out).iterdir()}

    def interrupted(self, records, usual=ChatEncoder.encode):
        if records[0].where.endswith("line 21"):
            raise KeyboardInterrupt
        return usual(self, records)

    with patch.object(ChatEncoder, "encode", interrupted), pytest.raises(KeyboardInterrupt):
        prepare("out", 1)
    assert prepare("out", 2) == prepare("whole", 1) == prepare("whole", 3) != prepare("later", 2)
    assert "Resuming after" in capsys.readouterr().err
