"""Every causal LM type of the installed transformers is trained exactly, or refused by name."""

import pytest
import torch
from safetensors.torch import load_file

from meshwright import InputError
from meshwright.models.export import Contents, write_weights
from meshwright.models.pretrained import open_pretrained
from meshwright.spec.layout import Layout
from tests.support.cases import Case, assert_within_rounding, observe, random_steps
from tests.support.oracle import load_model
from tests.support.zoo import TYPES, NotShrunk, save_small_model

pytestmark = pytest.mark.slow


def outcome(pool, model_type, folder):
    """One of exact, refused and unbuilt. Anything else fails."""
    try:
        save_small_model(model_type, folder)
    except NotShrunk as error:
        return f"unbuilt: {error}"
    try:
        case = Case(
            folder, Layout(micro_batch=2), random_steps(1, 2), model={"implementation": "transformers"}
        ).opened()
        weights = open_pretrained(folder, case.spec)
    except InputError as error:
        return f"{'refused' if f'model_type={model_type}' in str(error) else 'WRONG'}: {error}"
    if any(hasattr(module, "_apply_gate") for module in load_model(folder).modules()):
        case.layout = Layout(dp=2, ep=2)
    assert_within_rounding(observe(pool, case), case)

    (out := folder / "export").mkdir()
    groups = weights.arrangement.trained
    write_weights(out, Contents(case.spec.shapes, groups, case.spec.origin), weights, torch.float32)
    source, carried = (
        load_file(folder / "model.safetensors"),
        {n for g in weights.arrangement.carried for n in g.tensors},
    )
    torch.testing.assert_close(
        load_file(out / "model.safetensors"), {n: source[n] for n in source.keys() - carried}, rtol=0, atol=0
    )
    return "exact" + " at ep=2" * (case.layout.ep > 1)


@pytest.mark.timeout(1200)
def test_at_least_120_types_are_exact_and_none_is_wrong_in_silence(pool, tmp_path):
    outcomes = {}
    for model_type in TYPES:
        try:
            outcomes[model_type] = outcome(pool, model_type, tmp_path / model_type)
        except Exception as error:
            outcomes[model_type] = f"WRONG: {error!r}"
    print(*(f"{model_type}: {what}" for model_type, what in outcomes.items()), sep="\n")
    assert {model_type: what for model_type, what in outcomes.items() if what.startswith("WRONG")} == {}
    assert sum(what.startswith("exact") for what in outcomes.values()) >= 120
    assert list(outcomes.values()).count("exact at ep=2") >= 40
