"""The document mask, against transformers on each document alone."""

from contextlib import ExitStack
from itertools import accumulate, pairwise
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

from meshwright.data.sample.rows import starts_after
from meshwright.models.llama import mixers
from meshwright.parallel import context
from meshwright.parallel.masks import DocumentFinder
from meshwright.spec.layout import Layout
from meshwright.spec.partition import zigzag_positions
from tests.support.cases import END, Case, assert_close_by_norm, assert_matches_oracle, document_steps, observe
from tests.support.oracle import load_model, summed_loss


def _losses_without_updates(device, case):
    mesh, trainer = case.build(device)
    losses = []
    for step in range(1, len(case.steps) + 1):
        loss = trainer.pipeline.evaluate(case.batch(mesh, step).micro_batches)
        losses.append(mesh.world.all_reduce(loss, "loss").wait().item())
    return losses


@pytest.mark.parametrize("lengths", [(4, 12, 16), (1, 23, 1, 7), (8, 8, 8, 8), (31, 1)], ids=str)
def test_at_cp_2_each_document_has_the_loss_that_it_has_alone(pool, model_folder, lengths):
    source, bounds = model_folder("llama3-tied"), list(accumulate(lengths, initial=0))
    ids = torch.randint(END + 1, 101, (1, 33), generator=torch.Generator().manual_seed(2))
    ids[0, [bound - 1 for bound in bounds[1:]]] = END
    tokens, labels, model, steps, alone = ids[:, :-1], ids[:, 1:], load_model(source), [], []
    for start, stop in pairwise(bounds):
        only_this = torch.full_like(labels, -100)
        only_this[:, start:stop] = labels[:, start:stop]
        steps.append([(tokens, only_this)])
        alone.append(summed_loss(model, tokens[:, start:stop], labels[:, start:stop]).item())
    masked, unmasked = (
        pool.run(2, _losses_without_updates, Case(source, Layout(cp=2), steps, mask_at=end))[0] for end in (END, None)
    )
    assert masked == pytest.approx(alone, rel=1e-6)
    assert unmasked[-1] != pytest.approx(alone[-1], rel=1e-4)


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("llama", Layout(micro_batch=4)),
        ("llama3-tied", Layout(cp=2, micro_batch=4)),
        ("qwen3", Layout(cp=3, micro_batch=2, recompute="selective")),
        ("llama-biases", Layout(cp=4, micro_batch=4, recompute="full")),
        ("qwen3", Layout(tp=2, cp=2, micro_batch=4, sequence_parallel=False)),
        ("llama", Layout(cp=2, pp=2, micro_batch=2, schedule="zero-bubble")),
        ("qwen2-tied", Layout(tp=2, pp=2, dp=2, zero=3, micro_batch=1, schedule="interleaved", virtual_stages=2)),
    ],
    ids=str,
)
def test_gradients_and_updates_equal_the_oracle(pool, model_folder, model, layout):
    assert_matches_oracle(
        pool, Case(model_folder(model, num_hidden_layers=3), layout, document_steps(), clip=0.5, mask_at=END)
    )


def test_dropout_still_follows_the_place_in_the_batch(pool, model_folder):
    one, split = (
        observe(pool, Case(model_folder("llama"), layout, document_steps(1), dropout=0.2, mask_at=END))
        for layout in (Layout(micro_batch=4), Layout(tp=2, cp=2, micro_batch=2))
    )
    assert_close_by_norm(split.tensors["grad"], one.tensors["grad"])


@pytest.mark.parametrize("cp", [1, 2, 3, 6])
def test_the_segments_of_all_ranks_are_exactly_the_mask(cp):
    random, seq_len = np.random.default_rng(cp), 24
    tokens = (random.random((40, seq_len)) > np.linspace(0, 1, 40)[:, None] ** 3).astype(np.int64)
    number = np.cumsum(tokens == 0, axis=1) - (tokens == 0)
    expected = (number[:, :, None] == number[:, None, :]) & np.tri(seq_len, dtype=bool)
    seen, held = np.zeros(expected.shape, int), [np.array(zigzag_positions(seq_len, cp, i)) for i in range(cp)]
    for index, own in enumerate(held):
        found = DocumentFinder(seq_len, SimpleNamespace(size=cp, index=index), torch.device("cpu")).find(
            starts_after(tokens, 0)
        )
        assert found.positions.tolist() == (expected[:, own].sum(2) - 1).tolist()
        assert found.attended_pairs == expected[:, own].sum()
        for start, stop in pairwise(found.segments[index].packing.bounds[0].tolist()):
            positions = own[np.arange(start, stop) % len(own)]
            seen[start // len(own)][np.ix_(positions, positions)] += np.tri(stop - start, dtype=int)
        for owner in set(range(cp)) - {index}:
            queries, keys = context.visible_parts(index, owner, len(own))
            _, *stretches = found.segments[owner]
            for (row, at_q), (_, at_k) in zip(*stretches, strict=True):
                seen[row][np.ix_(own[queries][at_q], held[owner][keys][at_k])] += 1
    assert (seen == expected).all()


def _forms_of_fused_calls(device, case):
    mesh, trainer = case.build(device)
    forms = []
    for step in range(1, len(case.steps) + 1):
        with ExitStack() as stack:
            names = [(context, "merge_attention"), (mixers, "to_heads"), (mixers, "to_heads_backward")]
            spies = [stack.enter_context(patch.object(*name, wraps=getattr(*name))) for name in names]
            trainer.step(case.batch(mesh, step))
        calls = [tree_leaves(call.args) for spy in spies for call in spy.call_args_list]
        forms.append({tuple((x.shape, x.stride(), x.dtype) for x in call if torch.is_tensor(x)) for call in calls})
    return forms


def test_other_documents_give_the_compiler_nothing_new(pool, model_folder):
    """A compilation in a later step would look like a hang."""
    ((tokens, labels),) = document_steps(1)[0]
    steps = [[(ids, labels)] for ids in (torch.full_like(tokens, END), tokens, torch.full_like(tokens, END + 1))]
    case = Case(model_folder("qwen3"), Layout(cp=3, micro_batch=4), steps, mask_at=END)
    for first, *later in pool.run(3, _forms_of_fused_calls, case):
        assert len(first) >= 3
        assert later == [first, first]
