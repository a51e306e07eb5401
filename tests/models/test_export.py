import json

import pytest
import torch
from safetensors.torch import load_file

from meshwright.config.settings import ModelSettings
from meshwright.models import export
from meshwright.models.pretrained import open_pretrained
from meshwright.models.source import open_model_source
from meshwright.models.weight_files import INDEX_FILE, SINGLE_FILE
from tests.support.oracle import load_model


@pytest.mark.parametrize(
    ("name", "dtype", "file_bytes"),
    [
        ("llama3-tied", torch.float32, 10**9),
        ("llama-biases", torch.float32, 40_000),
        ("qwen2-tied", torch.bfloat16, 10_000),  # Smaller than the embedding.
    ],
)
def test_transformers_loads_what_is_written(model_folder, tmp_path, monkeypatch, name, dtype, file_bytes):
    monkeypatch.setattr(export, "FILE_BYTES", file_bytes)
    monkeypatch.setattr(export, "_BAND_ELEMENTS", 500)
    source, reads = open_model_source(ModelSettings(source=model_folder(name))), []
    weights = open_pretrained(source.folder, source.spec)

    def read(*request):
        reads.append(request)
        return weights(*request)

    contents = export.Contents(source.spec.shapes, source.spec.arrange().trained)
    export.write_weights(tmp_path, contents, read, dtype)
    export.write_description(tmp_path, source.config, None, None, dtype)

    expected = {key: tensor.to(dtype).float() for key, tensor in load_model(source.folder).state_dict().items()}
    torch.testing.assert_close(load_model(tmp_path).state_dict(), expected, rtol=0, atol=0)
    assert open_model_source(ModelSettings(source=tmp_path)).spec == source.spec
    assert open_pretrained(tmp_path, source.spec).tensors.keys() == weights.tensors.keys()
    assert len(reads) == len(set(reads))
    assert max(box.size for _, box in reads) <= 500

    sizes = {path.name: [t.nbytes for t in load_file(path).values()] for path in tmp_path.glob("*.safetensors")}
    assert all(sum(own) <= file_bytes or len(own) == 1 for own in sizes.values())
    if (tmp_path / INDEX_FILE).exists():
        index = json.loads((tmp_path / INDEX_FILE).read_text())
        assert index["metadata"]["total_size"] == sum(map(sum, sizes.values())) > file_bytes
        assert set(index["weight_map"].values()) == set(sizes)
    else:
        assert list(sizes) == [SINGLE_FILE]


@pytest.mark.parametrize("stored", [{}, {"dtype": "float16"}])
def test_the_config_is_kept_and_names_the_written_type(tmp_path, stored):
    export.write_description(tmp_path, {"remarks": "kept"} | stored, None, None, torch.bfloat16)
    written = json.loads((tmp_path / "config.json").read_text())
    assert written == {"remarks": "kept", "dtype": "bfloat16", "torch_dtype": "bfloat16"}
