import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.published_rows import Gpt
from meshwright.config.settings import ModelSettings
from meshwright.models.source import open_model_source
from meshwright.planner.flops import flops_per_token, step_flops
from meshwright.spec.layout import Layout
from meshwright.spec.workload import Traits, Workload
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


@pytest.mark.parametrize(("recompute", "passes"), [("none", 3), ("full", 4)])
def test_a_two_matrix_model_follows_megatrons_formula(recompute, passes):
    """A layer's forward pass takes 24h^2 + 4sh a token. `step_flops` meets real steps in test_traffic.py."""
    model = Gpt(layers=24, hidden=2304, heads=24, kv_heads=24, head_dim=96, mlp_width=4 * 2304, vocab=51_200)
    layers, output = 24 * (24 * 2304**2 + 4 * 2048 * 2304), 6 * 2304 * 51_200
    assert flops_per_token(model, 2048) == 3 * layers + output
    traits = Traits(fused_attention=False, recomputes_last_product=True)
    executed = step_flops(Workload(model, 2048, 512, traits=traits), Layout(tp=8, recompute=recompute))
    assert executed == 512 * 2048 * (passes * layers + output)
