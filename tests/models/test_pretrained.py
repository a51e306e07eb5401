"""A folder's weights are read exactly, or refused with the tensor or the file named."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from meshwright.config.settings import ModelSettings
from meshwright.errors import InputError
from meshwright.models.llama.spec import EMBEDDING, FINAL_NORM, OUTPUT
from meshwright.models.pretrained import open_pretrained
from meshwright.models.source import open_model_source
from meshwright.models.weight_files import INDEX_FILE, SINGLE_FILE, sign_of_weights
from meshwright.spec.params import whole_box
from tests.support.oracle import load_model

QUERY = "model.layers.1.self_attn.q_proj.weight"


@pytest.fixture
def source(model_folder):
    return open_model_source(ModelSettings(source=model_folder("llama-biases")))


@pytest.fixture
def tensors(source):
    return load_file(source.folder / SINGLE_FILE)


@pytest.fixture
def sharded(source, tmp_path):
    load_model(source.folder).save_pretrained(tmp_path, max_shard_size="60KB")
    files = sorted(tmp_path.glob("*.safetensors"))
    assert len(files) > 2
    return files


def save(folder, tensors):
    save_file({name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}, folder / SINGLE_FILE)
    return folder


def assert_holds(folder, spec, tensors):
    read = open_pretrained(folder, spec)
    for block in range(spec.layers + 2):
        for param in spec.params(block, tp=4, tp_index=1):
            whole = whole_box(param.shape)
            expected = tensors[param.name].view(whole.shape)[param.box.within(whole)]
            assert torch.equal(read(param.name, param.box), expected), param.name


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_slices_are_read_in_any_float_type(source, tensors, tmp_path, dtype):
    tensors = {name: tensor.to(dtype) for name, tensor in tensors.items()}
    assert_holds(save(tmp_path, tensors), source.spec, tensors)


def test_files_sharded_by_transformers(source, tensors, sharded):
    assert_holds(sharded[0].parent, source.spec, tensors)


def test_stored_rotary_frequencies_are_passed_over(source, tensors, tmp_path):
    save(tmp_path, tensors | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)})
    assert open_pretrained(tmp_path, source.spec).files.keys() == source.spec.shapes.keys()


@pytest.mark.parametrize("names", [[EMBEDDING], [OUTPUT], [EMBEDDING, OUTPUT]])
def test_a_tied_matrix_may_be_stored_under_either_name_or_both(source, tensors, tmp_path, names):
    save(tmp_path, tensors | {EMBEDDING: None, OUTPUT: None} | dict.fromkeys(names, tensors[EMBEDDING]))
    assert_holds(tmp_path, replace(source.spec, tied_embedding=True), tensors)


def test_tied_matrices_that_differ_are_refused(source, tensors, tmp_path):
    tensors[OUTPUT] = tensors[EMBEDDING].clone()
    tensors[OUTPUT][-1, -1] += 1e-3
    with pytest.raises(InputError, match="Set tie_word_embeddings to false"):
        open_pretrained(save(tmp_path, tensors), replace(source.spec, tied_embedding=True))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({QUERY: None}, f"lacks {QUERY}"),
        ({OUTPUT: None}, f"lacks {OUTPUT}"),
        ({EMBEDDING: None}, f"lacks {EMBEDDING}"),
        ({"score.weight": torch.ones(2)}, "holds score.weight"),
        ({QUERY: torch.ones(24, 48)}, rf"{QUERY} has shape \[24, 48\], and config.json says \[48, 24\]"),
        ({QUERY: torch.ones(48, 24, dtype=torch.int8)}, f"{QUERY} is stored as I8. Quantized"),
        ({QUERY: torch.ones(48, 24).to(torch.float8_e4m3fn)}, f"{QUERY} is stored as F8_E4M3. Quantized"),
        ({QUERY: torch.ones(576, 1, dtype=torch.uint8)}, f"{QUERY} is stored as U8. Quantized"),
    ],
)
def test_a_wrong_tensor_is_named(source, tensors, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        open_pretrained(save(tmp_path, tensors | changes), source.spec)


def test_a_config_with_fewer_layers_than_the_files_is_refused(source):
    with pytest.raises(InputError, match=r"holds model\.layers\.4\..* and 13 more tensors"):
        open_pretrained(source.folder, replace(source.spec, layers=4))


@pytest.mark.parametrize("kept_bytes", [0, 5, 100, -1])
def test_a_truncated_file_is_named(source, tmp_path, kept_bytes):
    (tmp_path / SINGLE_FILE).write_bytes((source.folder / SINGLE_FILE).read_bytes()[:kept_bytes])
    with pytest.raises(InputError, match=f"{SINGLE_FILE} is missing, cut short"):
        open_pretrained(tmp_path, source.spec)


def test_a_missing_shard_is_named(source, sharded):
    sharded[1].unlink()
    with pytest.raises(InputError, match=f"{sharded[1].name} is missing"):
        open_pretrained(sharded[1].parent, source.spec)


def test_a_tensor_in_two_shards_is_refused(source, tensors, sharded):
    for path in sharded[:2]:
        save_file({name: t.clone() for name, t in load_file(path).items()} | {FINAL_NORM: tensors[FINAL_NORM]}, path)
    with pytest.raises(InputError, match=f"{FINAL_NORM} is in both"):
        open_pretrained(sharded[0].parent, source.spec)


@pytest.mark.parametrize("weight_map", [None, [], {QUERY: 1}, {QUERY: "../other.safetensors"}])
def test_a_malformed_index_is_refused(source, tmp_path, weight_map):
    (tmp_path / INDEX_FILE).write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(InputError, match="weight_map must map"):
        open_pretrained(tmp_path, source.spec)


@pytest.mark.parametrize("name", ["pytorch_model.bin", "consolidated.00.pth", "consolidated.safetensors", "q4.gguf"])
def test_weights_in_another_format_do_not_pass_for_none(source, tmp_path, name):
    (tmp_path / "config.json").touch()
    assert not sign_of_weights(tmp_path)
    (tmp_path / name).touch()
    assert sign_of_weights(tmp_path)
    with pytest.raises(InputError, match=r"never unpickles.*model\.init=random"):
        open_pretrained(tmp_path, source.spec)
