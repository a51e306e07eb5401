import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from meshwright.planner.flops import flops_per_token
from meshwright.spec.settings import ModelSettings
from meshwright.spec.source import open_model_source
from tests.support.oracle import load_model


def spec_of(source):
    return open_model_source(ModelSettings(source=source)).spec


@pytest.mark.parametrize("name", ["llama", "qwen2-tied", "qwen3"])
def test_flops_equal_what_torch_counts_in_transformers(model_folder, name):
    folder, tokens = model_folder(name), torch.ones(2, 19, dtype=torch.long)
    model = load_model(folder)
    with FlopCounterMode(display=False) as counter:
        model(tokens).logits.sum().backward()
    # Some versions of transformers make the rotary angles with a matrix product.
    rotary = sum(sum(ops.values()) for module, ops in counter.get_flop_counts().items() if "rotary_emb" in module)
    assert flops_per_token(spec_of(folder), 19) * tokens.numel() == counter.get_total_flops() - rotary


def test_the_causal_figure_counts_half_of_attention():
    model = spec_of("llama3-8b")
    assert flops_per_token(model, 8192, causal=True) == flops_per_token(model, 4096) < flops_per_token(model, 8192)
