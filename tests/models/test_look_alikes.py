"""Sliding windows, YaRN, LongRoPE, partial RoPE, Granite's multipliers and Phi-3's files, against transformers."""

import numpy as np
import pytest

from meshwright.ops.band import band_pieces
from meshwright.spec.layout import Layout
from tests.support.cases import END, Case, as_stored, assert_near_oracle, document_steps, observe, random_steps
from tests.support.tiers import first_tier

CASES = [
    ("alternate-windows", Layout(tp=2, cp=2, micro_batch=2), None),
    ("window", Layout(micro_batch=2), None),
    ("window", Layout(cp=3, micro_batch=2, recompute="full"), END),
    ("alternate-windows", Layout(pp=2, dp=2, zero=3), END),
    ("late-windows-yarn", Layout(cp=2, pp=2, recompute="selective"), None),
    ("window", Layout(cp=4), None),
    ("granite", Layout(tp=2, pp=2, schedule="zero-bubble"), None),
    ("granite", Layout(cp=2), END),
    ("phi3", Layout(tp=2, cp=2, micro_batch=2), END),
    ("phi3", Layout(tp=4), None),
    ("phi3-longrope", Layout(cp=2, dp=2, zero=3), None),
]


@pytest.mark.parametrize(("name", "layout", "mask_at"), first_tier(CASES, every=2), ids=str)
def test_equal_to_transformers(pool, model_folder, name, layout, mask_at):
    case = Case(model_folder(name), layout, document_steps() if mask_at else random_steps(batch=4), mask_at=mask_at)
    assert type(case.opened().spec).__name__ in ("Llama", "Phi3")
    observed = observe(pool, case)
    observed.tensors = {kind: as_stored(case, tensors) for kind, tensors in observed.tensors.items()}
    assert_near_oracle(observed, case.expected())


def test_the_pieces_of_a_band_hold_each_visible_pair_once():
    random = np.random.default_rng(0)
    for _ in range(500):
        a, b, c, d = sorted(random.choice(40, 4, replace=False))
        queries, keys, window = range(c, d), range(a, random.choice([b, d])), random.integers(1, 30)
        counts = np.zeros((40, 40), dtype=int)
        for own_queries, own_keys, causal in band_pieces(queries, keys, window):
            pairs = np.ones((len(own_queries), len(own_keys)), dtype=int)
            counts[np.ix_(own_queries, own_keys)] += np.tril(pairs) if causal else pairs
        assert counts.tolist() == [
            [int(q in queries and k in keys and 0 <= q - k < window) for k in range(40)] for q in range(40)
        ]
