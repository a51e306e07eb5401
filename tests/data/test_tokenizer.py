import json
import sys

import pytest
import sentencepiece
import tokenizers
import transformers

from meshwright.data.read.pieces import Piece
from meshwright.data.tokenize.folder import has_tokenizer
from meshwright.data.tokenize.loading import load_tokenizer
from meshwright.errors import InputError


def encode(tokenizer, *documents):
    return tokenizer.encode(list(map(Piece, documents))).tolist()


def auto_tokenizer(folder, model_type):
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return transformers.AutoTokenizer.from_pretrained(folder)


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


def test_the_end_token_can_be_chosen_and_must_be_where_none_is_named(make_tokenizer):
    folder = str(make_tokenizer(template="$A </s>"))
    assert encode(load_tokenizer(folder, end_id=0), "", "<s>") == [0, 0]
    folder = str(make_tokenizer(template="$A", config={}))
    with pytest.raises(InputError, match=r"names no eos_token.*data\.end_id"):
        load_tokenizer(folder).check_can_encode()
    with pytest.raises(InputError, match="has no id 999"):
        load_tokenizer(folder, end_id=999).check_can_encode()
    assert encode(load_tokenizer(folder, end_id=7), "") == [7]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("tokenizer.model", "no SentencePiece model"),
        ("qwen.tiktoken", "A file of tiktoken"),
        ("vocab.json", "no merges.txt"),
        ("vocab.json merges.txt", "cannot convert"),
        ("tokenizer.json", "Cannot load"),
    ],
)
def test_files_that_cannot_be_loaded_refuse_text_and_are_still_saved(tmp_path, names, message):
    for name in names.split():
        (tmp_path / name).write_text("{}")
    tokenizer = load_tokenizer(str(tmp_path))
    with pytest.raises(InputError, match=message):
        tokenizer.check_can_encode()
    tokenizer.save(tmp_path / "out")
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == sorted(names.split())


def test_refuses_a_folder_without_a_tokenizer(tmp_path):
    assert not has_tokenizer(tmp_path)
    with pytest.raises(InputError, match=r"has no tokenizer\.json"):
        load_tokenizer(str(tmp_path))


def warnings(tokenizer, *texts):
    return " ".join(note.message for note in tokenizer.review(texts) if note.is_warning)


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config.json": {"split_special_tokens": True}},
        {"tokenizer_config.json": {"added_tokens_decoder": {"0": {"content": "<s>", "lstrip": True, "special": True}}}},
        {"tokenizer_config.json": {"pad_token": "<pad>", "additional_special_tokens": ["<a>", "mesh"]}},
        {"tokenizer_config.json": {"extra_special_tokens": {"image_token": "<a>"}}},
        {"tokenizer_config.json": {"eos_token": "<a>"}},
        {"added_tokens.json": {"<a>": 321, "<pad>": 320}},
        {"special_tokens_map.json": {"pad_token": {"content": "<pad>", "rstrip": True}}},
    ],
    ids=str,
)
def test_what_the_config_says_is_applied_as_by_transformers(make_tokenizer, tmp_path, files):
    text, plain = "the <s> mesh<a> <pad> it's</s> x", load_tokenizer(str(make_tokenizer()))
    folder = make_tokenizer(config={"eos_token": "</s>", **files.get("tokenizer_config.json", {})})
    for name in files.keys() - {"tokenizer_config.json"}:
        (folder / name).write_text(json.dumps(files[name]))
    ours, theirs = load_tokenizer(str(folder)), auto_tokenizer(folder, "llama")
    assert encode(ours, text) == [*theirs.encode(text), theirs.eos_token_id] != encode(plain, text)
    assert len({ours.fingerprint, plain.fingerprint}) == len({ours.content, plain.content}) == 2
    ours.save(tmp_path / "out")
    assert auto_tokenizer(tmp_path / "out", "llama").encode(text) == theirs.encode(text)


@pytest.mark.parametrize(
    ("template", "key", "value", "prefix"), [("$A", "add_bos_token", True, [0]), ("<s> $A", "add_bos_token", False, [])]
)
def test_the_config_overrules_the_template_and_the_export_agrees(
    make_tokenizer, tmp_path, template, key, value, prefix
):
    config = {"bos_token": "<s>", "eos_token": "</s>", key: value}
    generic = load_tokenizer(str(make_tokenizer(template=template, config=config)))
    assert (generic.prefix, "does not apply" in warnings(generic)) == ([0] * (not value), True)
    folder = make_tokenizer(template=template, config=config | {"tokenizer_class": "LlamaTokenizerFast"})
    ours = load_tokenizer(str(folder))
    assert encode(ours, "") == [*prefix, 1]
    assert f"add_bos_token={json.dumps(value)}" in warnings(ours)
    ours.save(tmp_path / "out")
    assert auto_tokenizer(tmp_path / "out", "llama").encode("") == prefix
    again = load_tokenizer(str(tmp_path / "out"))
    assert (again.content, key in warnings(again)) == (ours.content, False)


def test_a_prefix_space_is_applied_as_by_gpt2s_class(make_tokenizer):
    config = {"eos_token": "</s>", "tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}
    folder = make_tokenizer(config=config)
    ours = load_tokenizer(str(folder))
    assert encode(ours, "the") == [*auto_tokenizer(folder, "gpt2").encode("the"), 1] == encode(ours, " the")


def test_a_difference_from_transformers_is_shown_and_its_advice_works(make_tokenizer, tmp_path, prose):
    folder = make_tokenizer("llama3", config={"eos_token": "</s>", "tokenizer_class": "GPT2Tokenizer"})
    assert "tokenizes 1 of the first 2 documents otherwise" in warnings(load_tokenizer(str(folder)), "the", prose)
    assert "none at this data's start" in warnings(load_tokenizer(str(folder)), "the")
    (theirs := auto_tokenizer(folder, "gpt2")).save_pretrained(tmp_path / "out")
    ours = load_tokenizer(str(tmp_path / "out"))
    assert (encode(ours, prose), warnings(ours, prose)) == ([*theirs.encode(prose), 1], "")


def test_the_content_is_the_same_however_the_files_are_spelled(make_tokenizer):
    first = load_tokenizer(str(folder := make_tokenizer()))
    parts = json.loads((folder / "tokenizer.json").read_text())
    parts["model"]["merges"] = [" ".join(pair) for pair in parts["model"]["merges"]]
    (folder / "tokenizer.json").write_text(json.dumps(parts | {"decoder": None}, sort_keys=True))
    assert load_tokenizer(str(folder / "tokenizer.json")).content == first.content
    parts["model"]["merges"].pop()
    (folder / "tokenizer.json").write_text(json.dumps(parts))
    assert load_tokenizer(str(folder)).content != first.content


@pytest.mark.parametrize("family", ["GPT2Tokenizer", "Qwen2Tokenizer", None])
def test_a_vocabulary_and_merges_give_transformers_ids(make_tokenizer, tmp_path, prose, family):
    (folder := tmp_path / "bare").mkdir()
    tokenizers.Tokenizer.from_file(str(make_tokenizer("llama3") / "tokenizer.json")).model.save(str(folder))
    if family:
        (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": family, "eos_token": "</s>"}))
    ours, theirs = load_tokenizer(str(folder)), getattr(transformers, family or "GPT2Tokenizer").from_pretrained(folder)
    assert encode(ours, prose) == [*theirs.encode(prose), theirs.eos_token_id]
    assert ("does not say which family" in warnings(ours)) == (family is None)


@pytest.fixture
def sentencepiece_folder(tmp_path, prose):
    options = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity", "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(prose.splitlines()),
        model_prefix=tmp_path / "tokenizer",
        vocab_size=320,
        remove_extra_whitespaces=False,
        **options,
    )
    return tmp_path


def test_a_sentencepiece_model_alone_gives_its_own_ids(sentencepiece_folder, prose):
    theirs = sentencepiece.SentencePieceProcessor(str(sentencepiece_folder / "tokenizer.model"))
    ours = load_tokenizer(str(sentencepiece_folder))
    assert encode(ours, prose) == theirs.encode(prose, add_eos=True)
    assert "SentencePiece tokenizes" not in warnings(ours, prose)


def test_a_converted_tokenizer_runs_no_code_and_its_copy_needs_no_conversion(sentencepiece_folder, prose, monkeypatch):
    config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    (sentencepiece_folder / "tokenizer_config.json").write_text(json.dumps(config))
    expected = [*auto_tokenizer(sentencepiece_folder, "llama").encode(prose), 2]
    code = {"auto_map": {"AutoTokenizer": ["mine.Mine", None]}}
    (sentencepiece_folder / "tokenizer_config.json").write_text(json.dumps(config | code))
    (sentencepiece_folder / "mine.py").write_text("raise SystemExit")
    ours = load_tokenizer(str(sentencepiece_folder))
    assert (encode(ours, prose), expected[0]) == (expected, 1)
    assert "never run" in warnings(ours)
    assert "SentencePiece tokenizes 1 of the first 1 documents otherwise" in warnings(ours, " the")
    ours.save(sentencepiece_folder / "out")
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert encode(load_tokenizer(str(sentencepiece_folder / "out")), prose) == expected
    with pytest.raises(InputError, match=r"pip install 'meshwright\[transformers\]'"):
        load_tokenizer(str(sentencepiece_folder)).check_can_encode()
