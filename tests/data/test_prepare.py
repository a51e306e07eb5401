import errno
import gzip
import json
import os
import signal
import sys

import numpy as np
import pytest
import tokenizers

from meshwright.data.prepare import encode, preparing, writer
from meshwright.data.prepare.destination import prepare_folder
from meshwright.data.read import pieces
from meshwright.data.tokenize.base import ByteTokenizer
from meshwright.errors import InputError
from tests.support.program import MESHWRIGHT, Program, run

# The real command, in small steps. After 40 batches it only waits to be killed.
STALLING = """
import itertools, time
from meshwright.cli.main import main
from meshwright.data.prepare import encode
from meshwright.data.prepare import preparing
from meshwright.data.prepare import writer
encode.BATCH_CHARS, writer.SHARD_TOKENS, preparing.SAVE_EVERY_S = 500, 1000, 0
append, count = writer.TokenWriter.append, itertools.count()
def stall(self, tokens):
    append(self, tokens)
    if next(count) == 40:
        open("stalled", "w").close()
        time.sleep(300)
writer.TokenWriter.append = stall
main()
"""


@pytest.fixture(autouse=True)
def corpus(tmp_path, monkeypatch, prose):
    """The documents of the folder `in`."""
    monkeypatch.chdir(tmp_path)
    documents = [prose[i * 7 :][: 50 + i] for i in range(240)]
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.txt").write_text(prose, encoding="utf-8")
    lines = [json.dumps({"text": text}) + "\n" for text in documents]
    (tmp_path / "in/b.jsonl.gz").write_bytes(gzip.compress("".join(lines[:200]).encode()))
    (tmp_path / "in/c.jsonl").write_text("".join(lines[200:]))
    return [prose, *documents]


@pytest.fixture
def prepare(tmp_path, monkeypatch):
    monkeypatch.setattr(encode, "BATCH_CHARS", 500)
    monkeypatch.setattr(pieces, "PIECE_CHARS", 100)
    monkeypatch.setattr(writer, "SHARD_TOKENS", 1000)
    return lambda *inputs, out="out", tokenizer="bytes", field="text": prepare_folder(
        inputs or ["in"], str(tokenizer), field, tmp_path / out
    )


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def tokens(folder):
    return np.concatenate([np.load(path) for path in sorted(folder.glob("tokens-*.npy"))]).tolist()


def as_bytes(documents):
    return [token for text in documents for token in (*text.encode(), 256)]


def interrupt(prepare, monkeypatch, batches, error=KeyboardInterrupt):
    append, left = writer.TokenWriter.append, iter(range(batches, -1, -1))

    def failing(self, tokens):
        append(self, tokens)
        if not next(left):
            raise error

    with monkeypatch.context() as patch, pytest.raises((KeyboardInterrupt, InputError)) as raised:
        patch.setattr(writer.TokenWriter, "append", failing) or prepare()
    return str(raised.value)


@pytest.mark.slow
def test_after_sigkill_the_same_command_makes_the_tokenizers_own_tokens(tmp_path, corpus, make_tokenizer, open_data):
    folder = make_tokenizer()
    words = ["prepare", "in", "--tokenizer", folder, "--out", "out"]
    with Program(sys.executable, "-c", STALLING, *words) as program:
        program.wait_until((tmp_path / "stalled").exists)
        assert "Another `meshwright prepare`" in run(*MESHWRIGHT, *words, status=2).stderr
        os.kill(program.process.pid, signal.SIGKILL)
        program.finish(-signal.SIGKILL)
    for source in ("out", "out/*.npy"):
        with pytest.raises(InputError, match="not fully prepared"):
            open_data(source)
    resume = STALLING.replace("== 40", "< 0")
    done = run(sys.executable, "-c", resume, *words)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    expected = [token for text in corpus for token in (*backend.encode(text).ids, 1)]
    assert "Resuming after" in done.stderr
    assert done.stdout == f"Prepared {len(expected):,} tokens of 241 document(s) in out\n"
    assert tokens(tmp_path / "out") == expected
    assert open_data("out").fingerprint == open_data("in", folder).fingerprint


@pytest.mark.parametrize("batches", [0, 3, 40, 85])
def test_a_resumed_folder_equals_an_uninterrupted_one(tmp_path, prepare, monkeypatch, corpus, batches):
    prepare(out="whole")
    interrupt(prepare, monkeypatch, batches)
    real, encoded = ByteTokenizer.encode, []
    monkeypatch.setattr(ByteTokenizer, "encode", lambda *args: encoded.extend(p.text for p in args[1]) or real(*args))
    prepare()
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")
    assert tokens(tmp_path / "out") == as_bytes(corpus)
    assert sum(map(len, encoded)) <= sum(map(len, corpus)) - 500 * batches


def test_goes_on_after_a_full_disk(tmp_path, prepare, monkeypatch, corpus, capsys):
    monkeypatch.setattr(preparing, "SAVE_EVERY_S", 0)
    assert "No space left" in interrupt(prepare, monkeypatch, 5, OSError(errno.ENOSPC, "No space left"))
    prepare()
    assert "Resuming after" in capsys.readouterr().err
    assert tokens(tmp_path / "out") == as_bytes(corpus)


def test_mending_a_file_keeps_the_work_before_it(tmp_path, prepare, corpus, capsys):
    (tmp_path / "in/d.jsonl").write_text('"spoilt"\n' * 2000 + "{\n")
    with pytest.raises(InputError, match=r"d\.jsonl, line 2001"):
        prepare()
    (tmp_path / "in/d.jsonl").write_text('"mended"')
    assert prepare().documents == 242
    assert "Resuming after" in capsys.readouterr().err
    assert tokens(tmp_path / "out") == as_bytes([*corpus, "mended"])


@pytest.mark.parametrize("changed", ["in/a.txt", "out/tokens-000000.npy"])
def test_begins_again_when_what_was_done_no_longer_holds(tmp_path, prepare, monkeypatch, capsys, changed):
    interrupt(prepare, monkeypatch, 40)
    (tmp_path / changed).write_bytes((tmp_path / changed).read_bytes()[:-2] + b"!!")
    prepare()
    assert "Beginning again" in capsys.readouterr().err
    prepare(out="whole")
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


@pytest.mark.parametrize("finished", [True, False])
def test_never_overwrites_other_work(tmp_path, prepare, monkeypatch, make_tokenizer, finished):
    prepare() if finished else interrupt(prepare, monkeypatch, 9)
    before = tokens(tmp_path / "out")
    for inputs, options in [(["in/c.jsonl"], {}), ([], {"field": "body"}), ([], {"tokenizer": make_tokenizer()})]:
        with pytest.raises(InputError, match="another --out"):
            prepare(*inputs, **options)
    assert tokens(tmp_path / "out") == before


def test_a_finished_folder_is_checked_and_left_alone(tmp_path, prepare, monkeypatch):
    first = prepare(out="in/tokens")
    monkeypatch.setattr(preparing, "encode_files", pytest.fail)
    assert prepare(out="in/tokens") == prepare("in/**/*", out="in/tokens") == first
    np.load(tmp_path / "in/tokens/tokens-000003.npy", mmap_mode="r+")[0] += 1
    with pytest.raises(InputError, match="is damaged"):
        prepare(out="in/tokens")


def test_a_wrong_field_can_be_put_right(tmp_path, prepare):
    with pytest.raises(InputError, match="no field 'body'"):
        prepare(field="body")
    assert prepare().documents == 241


def test_inputs_keep_their_order_and_may_have_odd_names(tmp_path, prepare, capsys):
    names = ["z [1] *?.TXT", "a,b:1 'é' $x\n.txt", os.fsdecode(b"\xff.txt")]
    for name, text in zip(names, "123", strict=True):
        (tmp_path / name).write_text(text)
    prepare(*names, names[0], out="o [u]t*")
    assert tokens(tmp_path / "o [u]t*") == as_bytes("1231")
    assert "read more than once" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("source", "out", "message"),
    [
        ("in/a.txt", "in", "already holds other files"),
        ("in", "in/a.txt", "is a file"),
        ("in", "in/a.txt/below", "Cannot write"),
        ("ids.npy", "out", "need no preparing"),
        ("empty.jsonl", "out", "holds no documents"),
        ("nowhere", "out", "does not exist"),
    ],
)
def test_refusals(tmp_path, prepare, source, out, message):
    np.save("ids.npy", [1])
    (tmp_path / "empty.jsonl").touch()
    with pytest.raises(InputError, match=message):
        prepare(source, out=out)


def test_a_folder_that_the_first_release_made_with_a_card_is_still_done(tmp_path, capsys):
    (corpus := tmp_path / "corpus").mkdir()
    for name in ("README.md", "a.txt"):
        (corpus / name).write_text(name)
    manifest = prepare_folder([str(file) for file in sorted(corpus.iterdir())], "bytes", "text", tmp_path / "out")
    with pytest.raises(InputError, match="already prepared, from other"):
        prepare_folder([str(corpus)], "bytes", "text", tmp_path / "out")
    (tmp_path / "out/manifest.json").write_text(manifest.model_dump_json(exclude={"tokenizer_content"}))
    assert prepare_folder([str(corpus)], "bytes", "text", tmp_path / "out").documents == 2
    assert "An earlier release prepared" in capsys.readouterr().err


def test_what_the_first_release_left_unfinished_with_a_card_begins_again(
    tmp_path, prepare, monkeypatch, corpus, capsys
):
    (tmp_path / "in/README.md").write_text("A card.")
    every = sorted(str(file) for file in (tmp_path / "in").iterdir())
    interrupt(lambda: prepare(*every), monkeypatch, 5)
    with pytest.raises(InputError, match="unfinished work on other files"):
        prepare("in/c.jsonl")
    prepare()
    assert "Beginning again" in capsys.readouterr().err
    assert tokens(tmp_path / "out") == as_bytes(corpus)


def test_each_input_is_judged_alone_and_a_file_that_is_named_is_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("one/README.md", "one/a.py", "two/README.md", "two/b.jsonl", "stats.json", "c.py", "_SUCCESS"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text('"x"')
    inputs = ["one", "two", "stats.json", "c.py", "_SUCCESS"]
    assert prepare_folder(inputs, "bytes", "text", tmp_path / "out").documents == 4
    (tmp_path / "c.py").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    with pytest.raises(InputError, match="git lfs pull"):
        prepare_folder(inputs, "bytes", "text", tmp_path / "again")
