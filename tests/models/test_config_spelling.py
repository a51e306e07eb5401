"""model.config.KEY, and exports for transformers 4 and 5. The oracle is what transformers makes of the result."""

import copy
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from meshwright import InputError, RunConfig
from meshwright.data.read.pieces import Piece
from meshwright.data.tokenize.loading import load_tokenizer
from meshwright.models import source
from meshwright.models.export import write_description
from tests.models.test_llama_config import small
from tests.support.oracle import LOOK_ALIKES, MODELS, load_model, logits_of, save_random_model
from tests.support.zoo import save_small_model

LINEAR = {"rope_type": "linear", "factor": 2.0}
TRANSFORMERS_4 = Path(sys.prefix) / "transformers-4"


@pytest.fixture
def open_with(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "_open_wrapped", lambda origin: None)

    def opened(config, words=""):
        (tmp_path / "c.json").write_text(json.dumps(config))
        given = RunConfig.load(None, f"model.source={tmp_path}/c.json", *(f"model.config.{w}" for w in words.split()))
        (tmp_path / "run.toml").write_text(given.to_toml())
        assert RunConfig.load(tmp_path / "run.toml") == given
        return source.open_model_source(given.model)

    return opened


def as_transformers_reads(config):
    return transformers.AutoConfig.for_model(**copy.deepcopy(config))


@pytest.mark.parametrize("family", ["llama", "olmo2", "gpt_neox"])
@pytest.mark.parametrize(
    "rope", [{"rope_theta": 7.0, "rope_scaling": LINEAR}, {"rope_parameters": LINEAR | {"rope_theta": 7.0}}]
)
@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("rope_theta=5e5", ("linear", 2, 5e5)),
        ("rope_parameters.rope_theta=5e5", ("linear", 2, 5e5)),
        ("rope_scaling.factor=8.0 rope_theta=9", ("linear", 8, 9)),
        ("rope_parameters.factor=8.0 rope_theta=9", ("linear", 8, 9)),
        ("rope_scaling.factor=8.0 rope_parameters.rope_theta=9", ("linear", 8, 9)),
        ("rope_scaling=None rope_theta=9", ("default", None, 9)),
        ('rope_scaling={"rope_type":"yarn","factor":4.0} rope_theta=9', ("yarn", 4, 9)),
    ],
)
def test_rope_is_overridden_in_either_spelling(open_with, family, rope, words, expected):
    read = as_transformers_reads(open_with(small(family, **rope), words).config).rope_parameters
    assert (read["rope_type"], read.get("factor"), read["rope_theta"]) == expected


def test_values_are_typed_and_reach_the_model(open_with):
    words = "tie_word_embeddings=True rms_norm_eps=1e-3 hidden_act=swish pad_token_id=null eos_token_id=[1,2]"
    opened = open_with(small(pad_token_id=3), words)
    assert (opened.spec.tied_embedding, opened.spec.norm_eps, opened.spec.padding_id) == (True, 1e-3, None)
    assert opened.config["eos_token_id"] == [1, 2]


@pytest.mark.parametrize(
    ("config", "words", "message"),
    [
        (small(), "rope_thetta=5", r"model\.config\.rope_thetta would have no effect"),
        (small(), "rope_scaling.fator=5", "no effect"),
        (small("olmo2"), "sliding_window=5", "no effect"),
        (small("olmo2"), "rope_scaling.factor=4", "no effect without a type"),
        (small("olmo2", rope_scaling=LINEAR), "rope_parameters.fator=4", "no effect"),
        ({"model_type": "gpt2"}, "dropout=0.3", "no effect"),
        ({"model_type": "gpt2"}, "rope_theta=5", "no effect"),
        (small(), "rope_parameters=5", "is a table"),
        (small(), "hidden_size=wide", "with model.config: hidden_size is 'wide'"),
        ({"model_type": "gemma3", "text_config": {}}, "intermediate_size=8", r"under model\.config\.text_config"),
        ({"model_type": "gemma3_text", "rope_parameters": {"full_attention": {}}}, "rope_theta=5", "type of layer"),
    ],
)
def test_an_override_without_effect_is_refused(open_with, config, words, message):
    with pytest.raises(InputError, match=message):
        open_with(config, words)


def test_a_key_of_version_4_overrules_what_version_5_stored_in_its_place(open_with):
    words = "use_sliding_window=true sliding_window=4 max_window_layers=1"
    opened = open_with(as_transformers_reads(small("qwen2")).to_dict(), words)
    assert (opened.spec.sliding_window, opened.spec.full_attention_layers, opened.notes) == (4, {0}, ())
    opened = open_with(as_transformers_reads(small("gpt_neox")).to_dict(), "rotary_emb_base=7 rotary_pct=0.5")
    rope = as_transformers_reads(opened.config).rope_parameters
    assert (rope["rope_theta"], rope["partial_rotary_factor"]) == (7, 0.5)
    opened = open_with(small("gpt_neox", rotary_emb_base=5), "rope_theta=9 rotary_emb_base=7")
    assert as_transformers_reads(opened.config).rope_parameters["rope_theta"] == 7


@pytest.mark.parametrize(
    ("config", "word"),
    [(small("qwen2"), "sliding_window=4"), (small(), "rope_thetaa=null"), (small("olmo2"), "torch_dtype=float16")],
)
def test_an_override_that_changes_nothing_is_warned_of(open_with, config, word):
    [note] = open_with(config, f"{word} vocab_size=200 num_hidden_layers=2 eos_token_id=5").notes
    assert str(note) == f"warning: The model that is trained is the same without model.config.{word.split('=')[0]}."


@pytest.mark.parametrize("family", ["llama", "olmo2"])
def test_a_key_that_nothing_reads_gets_a_note_and_beside_code_a_warning(open_with, family):
    assert open_with(small(family, use_cache=True, torch_dtype="float16")).notes == ()
    [note] = open_with(small(family, internal_version="v1")).notes
    assert ("passed over internal_version," in note.message, note.is_warning) == (True, False)
    assert open_with(small(family, scale_emb=12, auto_map={"AutoModel": "own.Own"})).notes[0].is_warning


def test_transformers_5_reads_the_rope_of_every_type_as_before(tmp_path):
    checked = 0
    for family in transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        try:
            config = transformers.AutoConfig.for_model(family)
            rope = getattr(config.get_text_config(), "rope_parameters", None)
        except Exception:  # A few have no defaults, or several text models.
            continue
        if rope:
            write_description(tmp_path, json.loads(config.to_json_string()), None, None, torch.float32)
            assert transformers.AutoConfig.from_pretrained(tmp_path).get_text_config().rope_parameters == rope, family
            checked += 1
    assert checked > 100


@pytest.mark.slow
@pytest.mark.skipif(not TRANSFORMERS_4.exists(), reason="`make test-slow` installs transformers 4")
def test_transformers_4_gives_the_logits_and_ids_of_transformers_5(tmp_path):
    folders = [save_random_model(name, tmp_path / name) for name in MODELS | LOOK_ALIKES]
    theta = {"rope_type": "default", "rope_theta": 7.0}
    for family, rope in {
        "olmo2": LINEAR | {"rope_theta": 7.0},
        "gpt_neox": theta | {"partial_rotary_factor": 0.5},
        "gemma3_text": {"full_attention": LINEAR | {"rope_theta": 9.0}, "sliding_attention": theta},
    }.items():
        folders.append(save_small_model(family, tmp_path / family, rope_parameters=rope))
    tokens = torch.arange(40)[None]
    expected = [logits_of(load_model(folder), tokens) for folder in folders]
    for folder, logits in zip(folders, expected, strict=True):
        write_description(folder, json.loads((folder / "config.json").read_text()), None, None, torch.float32)
        assert torch.equal(logits_of(load_model(folder), tokens), logits), folder.name

    load_tokenizer("bytes").save(tmp_path / "bytes")
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "bytes", extra_special_tokens=["<a>"])
    theirs.save_pretrained(tmp_path / "saved-by-5")
    (tokenizer := load_tokenizer(str(tmp_path / "saved-by-5"))).save(tmp_path / "tokenizer")
    script = """
import sys, torch, transformers
assert transformers.__version__.startswith("4.")
models = (transformers.AutoModelForCausalLM.from_pretrained(path, attn_implementation="eager") for path in sys.argv[1:])
ids = dict(transformers.AutoTokenizer.from_pretrained("tokenizer")("a <a>"))
torch.save([ids, [model(torch.arange(40)[None]).logits for model in models]], "found.pt")
"""
    command, env = [sys.executable, "-c", script, *folders], os.environ | {"PYTHONPATH": str(TRANSFORMERS_4)}
    subprocess.run(command, cwd=tmp_path, env=env, check=True, timeout=200)
    ids, found = torch.load(tmp_path / "found.pt")
    assert (sorted(ids), [*ids["input_ids"], 256]) == (
        ["attention_mask", "input_ids"],
        tokenizer.encode([Piece("a <a>")]).tolist(),
    )
    for folder, one, other in zip(folders, found, expected, strict=True):
        torch.testing.assert_close(one, other, msg=folder.name)
