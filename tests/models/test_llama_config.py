"""config.json is read as transformers reads it, or refused by name."""

import copy
import inspect
import json
import re
from contextlib import suppress

import pytest
import torch
import transformers

from meshwright.config.files import locate_folder, read_json_object
from meshwright.errors import InputError
from meshwright.models.config_keys import NotHandTuned
from meshwright.models.families import parse_config, read_config
from meshwright.models.llama.positions import rotation_table
from meshwright.models.presets import PRESETS
from tests.models.published_configs import PUBLISHED, llama3_scaling

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


def small(family="llama", **changes):
    sizes = {"hidden_size": 256, "num_attention_heads": 32, "intermediate_size": 37, "vocab_size": 101}
    return {"model_type": family, "num_hidden_layers": 2, **sizes, **changes}


def assert_read_as_transformers_does(keys):
    """The oracle is the model that transformers builds, and not only its config object."""
    ours = parse_config(keys, "config.json")
    config = transformers.AutoConfig.for_model(**copy.deepcopy(keys))
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(config)
    assert ours.shapes == {name: tuple(tensor.shape) for name, tensor in theirs.named_parameters()}
    assert ours.head_dim == theirs.model.layers[0].self_attn.head_dim
    assert ours.norm_eps == theirs.model.norm.variance_epsilon
    assert ours.padding_id == theirs.model.embed_tokens.padding_idx
    assert (ours.max_positions, ours.init_std) == (config.max_position_embeddings, config.initializer_range)
    slides = "sliding_attention" in getattr(config, "layer_types", ["sliding_attention"])
    assert ours.sliding_window == (getattr(config, "sliding_window", None) if slides else None)

    rotation = rotation_table(ours.rope, ours.head_dim, torch.tensor([1]), torch.device("cpu"))
    rotary = type(theirs.model.rotary_emb)(config)
    torch.testing.assert_close(
        rotation.sin.flatten(), rotary.attention_scaling * rotary.inv_freq.sin(), rtol=1e-5, atol=0
    )

    for only_changes in (True, False):
        assert parse_config(json.loads(config.to_json_string(only_changes)), "respelled") == ours
    return ours


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_configs(name):
    config, count = PUBLISHED[name]
    assert assert_read_as_transformers_does(config).parameter_count == count


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("tiny", 853_376),
        ("llama2-7b", 6_738_415_616),
        ("llama3-1b", 1_235_814_400),
        ("llama3-3b", 3_212_749_824),
        ("llama3-8b", 8_030_261_248),
        ("llama3-70b", 70_553_706_496),
        ("llama3-405b", 405_853_388_800),
    ],
)
def test_presets_have_the_size_of_their_namesakes(name, count):
    assert assert_read_as_transformers_does(PRESETS[name]).parameter_count == count


@pytest.mark.hub
def test_smollm2():
    try:
        folder = locate_folder("HuggingFaceTB/SmolLM2-135M", ["config.json"])
    except (InputError, NotHandTuned) as error:
        pytest.skip(str(error))
    assert assert_read_as_transformers_does(read_json_object(folder / "config.json")).parameter_count == 134_515_008


@pytest.mark.parametrize(
    "config",
    [
        *(small(family) for family in FAMILIES),
        small("qwen2", num_key_value_heads=None),
        small(attention_bias=True, mlp_bias=True, head_dim=6, tie_word_embeddings=True),
        small("qwen3", attention_bias=True),
        small("mistral", attention_bias=False, sliding_window=None, head_dim=None),
        small(architectures=["LLaMAForCausalLM"], internal_version="v1", original_max_position_embeddings=1024),
        small(pad_token_id=-1, hidden_act="swish"),
        small(rope_theta=100_000, rope_scaling={"type": "linear", "factor": 4.0}),
        small(rope_scaling={"type": "linear", "rope_type": "linear", "factor": 4.0}),
        small(rope_theta=5e5, rope_parameters={"rope_type": "default"}),
        small(rope_theta=1e4, rope_parameters={"rope_type": "default", "rope_theta": 5e5}),
        small(max_position_embeddings=16_384, rope_parameters=llama3_scaling() | {"rope_theta": 5e5}),
        small(rope_scaling={"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}),
        small("qwen2", use_sliding_window=True),
        small("qwen2", use_sliding_window=True, max_window_layers=0),
        small("qwen2", use_sliding_window=True, max_window_layers=2),
        small("qwen3", use_sliding_window=True, layer_types=["full_attention", "sliding_attention"]),
        small("granite", attention_multiplier=0.01, logits_scaling=8, mlp_bias=True),
        small(rope_scaling={"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}),
        small("qwen3", rope_scaling={"rope_type": "yarn", "factor": 32.0, "truncate": False, "beta_fast": 16}),
        small(is_causal=True, is_encoder_decoder=False, pruned_heads={}, torchscript=False, typical_p=1.0),
    ],
)
def test_defaults_and_spellings(config):
    assert_read_as_transformers_does(config)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("llama", "architectures", ["LlamaForSequenceClassification"]),
        ("llama", "is_causal", False),
        ("llama", "rope_interleaved", True),
        ("llama", "use_rope", False),
        ("llama", "attn_logit_softcapping", 50.0),
        ("llama", "quantization_config", {"quant_method": "gptq"}),
        ("llama", "pruned_heads", {"0": [1]}),
        ("llama", "num_local_experts", 8),
        ("mistral", "attention_bias", True),
        ("mistral", "mlp_bias", True),
        ("qwen2", "attention_bias", False),
        ("qwen2", "use_mrope", True),
        ("qwen3", "layer_types", ["linear_attention"] * 2),
    ],
)
def test_unimplemented_features_are_refused_by_name(family, key, value):
    with pytest.raises(InputError, match=rf"^my\.json: {key}\b.* is not implemented"):
        parse_config(small(family, **{key: value}), "my.json")


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "olmoe"}, "model_type='olmoe'"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"attention_dropout": 0.1}, "attention_dropout=0.1"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "rope_type='dynamic'"),
        ({"rope_scaling": {"type": "yarn", "factor": 2.0, "mscale": 1.0}}, "mscale=1.0"),
        ({"model_type": "phi3", "pad_token_id": 0, "rope_scaling": {"type": "su"}}, "rope_type='su'"),
    ],
)
def test_what_is_not_hand_tuned_is_left_to_transformers_by_name(changes, named):
    with pytest.raises(NotHandTuned, match=f"{named} is not hand-tuned"):
        parse_config(small() | changes, "config.json")


def test_a_key_that_transformers_would_pass_over_is_refused_on_its_way_too():
    with pytest.raises(InputError, match="use_rope is not implemented"):
        parse_config(small(hidden_act="gelu", use_rope=False), "config.json")


@pytest.mark.parametrize("spelling", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize(
    ("rope", "named"),
    [
        ({"rope_type": "longrope"}, "short_factor is missing"),
        ({"rope_type": "default", "mrope_section": [1, 1, 2]}, "mrope_section"),
        ({"factor": 2.0}, "factor is not implemented"),
        ({"full_attention": {"rope_theta": 1e4}}, "full_attention"),
        ({"rope_type": "linear"}, "factor is missing"),
        (llama3_scaling() | {"high_freq_factor": 1.0}, "must exceed"),
    ],
)
def test_unimplemented_rope_is_refused_by_name(spelling, rope, named):
    with pytest.raises(InputError, match=f"{spelling}: .*{named}"):
        parse_config(small(**{spelling: rope}), "config.json")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": "256"}, "hidden_size is '256'; it must be a whole number"),
        ({"hidden_size": 256.0}, "whole number from 1 to 2147483647, without a point"),
        ({"rope_theta": None}, "rope_theta is null"),
        ({"vocab_size": True}, "vocab_size is True"),
        ({"num_attention_heads": 0}, "num_attention_heads is 0"),
        ({"num_key_value_heads": 5}, "must divide num_attention_heads=32"),
        ({"head_dim": 7}, "even head_dim"),
        ({"tie_word_embeddings": "false"}, "true or false"),
        ({"rms_norm_eps": float("nan")}, "a positive number"),
        ({"pad_token_id": 101}, "outside the vocabulary"),
        ({"max_window_layers": "28"}, "max_window_layers is '28'"),
        ({"layer_types": ["full_attention"] * 3}, "3 entries for num_hidden_layers=2"),
        ({"layer_types": ["sliding_attention"] * 2}, "no sliding_window is in use"),
        ({"rope_scaling": llama3_scaling(), "rope_parameters": {"rope_theta": 1e4}}, "disagree"),
    ],
)
def test_malformed_values_are_explained(changes, message):
    with pytest.raises(InputError, match=message):
        parse_config(small("qwen2", **changes), "config.json")


@pytest.mark.parametrize("family", FAMILIES)
def test_no_value_of_any_key_ends_in_a_traceback(family):
    complete = transformers.AutoConfig.for_model(**small(family)).to_dict() | {"rope_theta": 1e4}
    refusals = []
    for key in complete:
        for value in (None, True, -1, 0, 1.5, 10**400, float("inf"), "", "x", [], [[]], {}, {"x": {}}):
            try:
                parse_config(complete | {key: value}, "config.json")
            except (InputError, NotHandTuned) as error:
                refusals.append((key, str(error)))
    assert len(refusals) > 100
    assert [(key, message) for key, message in refusals if key not in message] == []


def test_the_suggested_ignore_keys_work():
    config = small(use_rope=False, clip_qkv=8)
    with pytest.raises(InputError, match=r"set model\.ignore_keys=use_rope,clip_qkv\.$"):
        parse_config(config, "config.json")
    assert parse_config(config, "config.json", ["use_rope", "clip_qkv"]) == parse_config(small(), "config.json")


@pytest.mark.parametrize("family", [*FAMILIES, "ministral", "granite", "phi3"])
def test_no_key_that_transformers_reads_is_passed_over(family):
    """The oracle is the source of transformers' model, and the fields of its config."""
    config = transformers.AutoConfig.for_model(**small(family, pad_token_id=0, head_dim=8))
    module = inspect.getmodule(transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)])
    named = re.findall(r"""config(?:\.|, ["'])(\w+)""", inspect.getsource(module))
    read = {*named, *config.to_dict()} - {"problem_type", "num_labels"}
    assert len(read) > 25
    for key in (*read, "internal_version"):
        with suppress(InputError, NotHandTuned):
            passed_over = read_config(small(family, pad_token_id=0) | {key: 3}, "config.json", ())[1]
            assert passed_over == [key] * (key == "internal_version")


def test_ignore_keys_cannot_hide_a_feature_that_is_known_to_matter():
    with pytest.raises(NotHandTuned, match="gelu"):
        parse_config(small(hidden_act="gelu"), "config.json", ["hidden_act"])


def test_the_config_is_left_as_it_was_for_the_export():
    config = PUBLISHED["Llama-3.1-8B"][0]
    before = copy.deepcopy(config)
    parse_config(config, "config.json")
    assert config == before
