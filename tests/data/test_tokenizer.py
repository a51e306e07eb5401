import json

import pytest
import tokenizers

from meshwright.data.read.pieces import Piece
from meshwright.data.tokenize.folder import has_tokenizer
from meshwright.data.tokenize.loading import load_tokenizer
from meshwright.errors import InputError


def encode(tokenizer, *documents):
    return tokenizer.encode(list(map(Piece, documents))).tolist()


def auto_tokenizer(folder, model_type):
    from transformers import AutoTokenizer

    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return AutoTokenizer.from_pretrained(folder)


def test_bytes():
    tokenizer = load_tokenizer("bytes")
    assert (tokenizer.vocab_size, tokenizer.end_id) == (257, 256)
    assert encode(tokenizer, "aé", "") == [97, 195, 169, 256, 256]


@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen2", "qwen3"])
def test_transformers_loads_the_saved_bytes_tokenizer(tmp_path, model_type):
    text = "".join(map(chr, range(256))) + " a , 数据 🙂 <|endoftext|>"
    load_tokenizer("bytes").save(tmp_path)
    theirs = auto_tokenizer(tmp_path, model_type)
    assert theirs.encode(text) == list(text.encode())
    assert theirs.decode(list(text.encode())) == text
    assert (len(theirs), theirs.eos_token_id) == (257, 256)


@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen3"])
def test_save_keeps_the_tokens_and_chat_template_and_no_code(tmp_path, make_tokenizer, prose, model_type):
    source = make_tokenizer(config={"tokenizer_class": "Mine", "auto_map": {"AutoTokenizer": ["mine.Mine", None]}})
    (source / "config.json").write_text('{"eos_token_id": 1}')
    (source / "mine.py").write_text("raise SystemExit")
    (source / "chat_template.jinja").write_text("{{ messages }}")
    ours, out = load_tokenizer(str(source)), tmp_path / "model"
    ours.save(out)
    assert {path.name for path in out.iterdir()} == {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}
    assert load_tokenizer(str(out)).fingerprint == ours.fingerprint
    theirs = auto_tokenizer(out, model_type)
    assert [*theirs.encode(prose), theirs.eos_token_id] == encode(ours, prose)
    assert theirs.chat_template == "{{ messages }}"


@pytest.mark.parametrize("text", ["a", "a</s>"])
@pytest.mark.parametrize(("template", "prefix"), [("$A", []), ("<s> $A", [0]), ("<s> $A </s>", [0]), ("</s> $A", [1])])
def test_a_document_gets_the_template_and_one_end_token(make_tokenizer, template, prefix, text):
    folder = make_tokenizer(template=template)
    letter = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).token_to_id("a")
    assert encode(load_tokenizer(str(folder)), text) == [*prefix, letter, 1]


def test_stored_truncation_padding_and_dropout_are_switched_off(make_tokenizer, prose):
    folder = make_tokenizer()
    expected = encode(load_tokenizer(str(folder)), prose, "a")
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.enable_truncation(8)
    backend.enable_padding(length=8)
    backend.model.dropout = 0.5
    backend.save(str(folder / "tokenizer.json"))
    assert encode(load_tokenizer(str(folder)), prose, "a") == expected


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tokenizer_config.json", {"eos_token": {"content": "</s>"}}),
        ("special_tokens_map.json", {"eos_token": "</s>"}),
        ("config.json", {"eos_token_id": [1, 0]}),
    ],
)
def test_finds_the_end_token(make_tokenizer, name, content):
    folder = make_tokenizer(config={})
    (folder / name).write_text(json.dumps(content))
    assert load_tokenizer(str(folder)).end_id == 1


def test_tokens_added_by_the_config_count(make_tokenizer):
    plain = load_tokenizer(str(make_tokenizer()))
    added = {str(plain.vocab_size): {"content": "<end>", "special": True}}
    extended = load_tokenizer(str(make_tokenizer(config={"eos_token": "<end>", "added_tokens_decoder": added})))
    assert (extended.end_id, extended.vocab_size) == (plain.vocab_size, plain.vocab_size + 1)
    assert extended.fingerprint != plain.fingerprint


@pytest.mark.parametrize(("config", "message"), [({}, "no token to end"), ({"eos_token": "<?>"}, "is not in")])
def test_refuses_a_tokenizer_without_an_end_token(make_tokenizer, config, message):
    with pytest.raises(InputError, match=message):
        load_tokenizer(str(make_tokenizer(config=config)))


@pytest.mark.parametrize(
    ("name", "present", "message"),
    [
        ("tokenizer.model", True, "Convert it"),
        ("vocab.json", True, "Convert it"),
        ("tokenizer.json", True, "Cannot load"),
        ("config.json", False, "has no tokenizer.json"),
    ],
)
def test_refuses_a_folder_without_a_usable_tokenizer(tmp_path, name, present, message):
    (tmp_path / name).write_text("{}")
    assert has_tokenizer(tmp_path) == present
    with pytest.raises(InputError, match=message):
        load_tokenizer(str(tmp_path))
