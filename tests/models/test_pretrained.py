"""A folder's weights are read exactly, or refused with the tensor or the file named."""

import json
import os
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
    assert open_pretrained(tmp_path, source.spec).tensors.keys() == source.spec.shapes.keys()


@pytest.mark.parametrize("names", [[EMBEDDING], [OUTPUT], [EMBEDDING, OUTPUT]])
def test_a_tied_matrix_may_be_stored_under_either_name_or_both(source, tensors, tmp_path, names):
    save(tmp_path, tensors | {EMBEDDING: None, OUTPUT: None} | dict.fromkeys(names, tensors[EMBEDDING]))
    assert_holds(tmp_path, replace(source.spec, tied_embedding=True), tensors)


def test_tied_matrices_that_differ_are_refused(source, tensors, tmp_path):
    tensors[OUTPUT] = tensors[EMBEDDING].clone()
    tensors[OUTPUT][-1, -1] += 1e-3
    with pytest.raises(InputError, match=r"model\.config\.tie_word_embeddings=false"):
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


@pytest.mark.parametrize(
    "name",
    [
        *("consolidated.00.pth", "consolidated.safetensors", "q4.GGUF", "model.safetensors.part", "trainer_state.json"),
        *("model-00001-of-00002.safetensors", "checkpoint-500/model.safetensors", "iter_1/__0_0.distcp"),
        *("model.tar.gz", "checkpoints/last.ckpt", "epoch_0/ft-model-00001-of-00002.safetensors"),
        ".cache/huggingface/download/abc.incomplete",
    ],
)
def test_weights_that_cannot_be_read_do_not_pass_for_none(source, tmp_path, name):
    for each in ("config.json", "data/train.bin", "runs/a/events.jsonl", "runs/a/model/model.safetensors", name):
        assert not sign_of_weights(tmp_path)
        (tmp_path / each).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / each).touch()
    assert sign_of_weights(tmp_path) == tmp_path / name
    with pytest.raises(InputError, match=rf"has {name}, but no .*model\.init=random"):
        open_pretrained(tmp_path, source.spec)


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("shards", [1, 3])
def test_pickled_weights_are_the_same_weights(source, tensors, tmp_path, shards, is_zip):
    files = {name: f"pytorch_model{f'-{n % shards}' * (shards > 1)}.bin" for n, name in enumerate(tensors)}
    for file in set(files.values()):
        held = {name: torch.nn.Parameter(tensors[name].t().contiguous().t()) for name in files if files[name] == file}
        torch.save(held, tmp_path / file, _use_new_zipfile_serialization=is_zip)
    if shards > 1:
        (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    assert_holds(tmp_path, source.spec, tensors)
    assert len({open_pretrained(folder, source.spec).fingerprint() for folder in (tmp_path, source.folder)}) == 1


class _MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_pickle_runs_no_code_even_where_torch_is_told_to(source, tensors, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    torch.save(tensors | {"extra": _MakesAFolder(tmp_path / "ran")}, tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match=r"names the code \w+\.mkdir"):
        open_pretrained(tmp_path, source.spec)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("held", "message"),
    [({"model": {}}, "'model' is not a dense"), ([], "holds a list"), ({"a": torch.ones(1, device="meta")}, "values")],
)
def test_a_pickle_that_is_no_state_dict_is_refused(source, tmp_path, held, message):
    torch.save(held, file := tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match=message):
        open_pretrained(tmp_path, source.spec)
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(InputError, match="cut short"):
        open_pretrained(tmp_path, source.spec)


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module.", "module._orig_mod.", "model.", "base_model.model.", None])
def test_a_wrappers_prefix_is_removed(source, tensors, tmp_path, prefix):
    def renamed(name):
        return prefix + name if prefix else name.replace(".self_attn", "._checkpoint_wrapped_module.self_attn")

    assert_holds(save(tmp_path, {renamed(name): each for name, each in tensors.items()}), source.spec, tensors)
    assert "prefix" in next(open_pretrained(tmp_path, source.spec).notes()).message


def test_a_larger_vocabulary_keeps_the_old_rows_and_starts_the_new_as_their_mean(source, tensors):
    for name in (EMBEDDING, OUTPUT):
        tensors[name] = torch.cat([tensors[name], tensors[name].double().mean(0).float().expand(149, -1)])
    assert_holds(source.folder, replace(source.spec, vocab=250), tensors)
    with pytest.raises(InputError, match=r"has shape \[101, 24\], and config.json says \[100, 24\]"):
        open_pretrained(source.folder, replace(source.spec, vocab=100))
    with pytest.raises(InputError, match=r"has shape \[(37, 24|37|24, 37)\]"):
        open_pretrained(source.folder, replace(source.spec, mlp_width=101))


def test_a_tied_model_that_was_saved_without_its_head(source, tensors, tmp_path):
    load_model(source.folder).model.save_pretrained(tmp_path)
    assert_holds(tmp_path, replace(source.spec, tied_embedding=True), tensors)
