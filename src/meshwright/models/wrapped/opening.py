"""From a config or a factory to a `Wrapped` whose cut has been checked, or to a refusal that says why."""

import math
import random
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

import torch
from torch._dynamo import OptimizedModule
from torch.utils._pytree import tree_leaves

from meshwright.config.imports import describe_error
from meshwright.errors import InputError
from meshwright.models.wrapped.anatomy import Anatomy, Origin
from meshwright.models.wrapped.axes import token_fault
from meshwright.models.wrapped.cut import Inputs
from meshwright.models.wrapped.spec import Wrapped
from meshwright.models.wrapped.specimen import CLOSE, EXACT, TOKENS, distance, on_one_rank
from meshwright.models.wrapped.trial import USUAL_CAUSES, Trial, Uncuttable, Whole

_USUAL_POSITIONS = 2048


def open_wrapped(origin: Origin) -> Wrapped:
    try:
        with on_one_rank(), torch.enable_grad():
            origin = origin if origin.factory else _with_best_attention(origin)
            with closing(Trial(origin)) as trial:
                return _examine(origin, trial)
    except Uncuttable as fault:
        raise InputError(f"{origin.name} cannot be cut into blocks: {fault}.") from None
    except InputError:
        raise
    except Exception as error:  # It is not our code.
        raise InputError(f"{origin.name} fails on a batch of {TOKENS} tokens: {describe_error(error)}.") from error


@torch.no_grad()
def _with_best_attention(origin: Origin) -> Origin:
    """Ours, or else torch's, where the model then gives the logits that transformers' plain attention gives."""
    from meshwright.models.wrapped.from_transformers import OURS, Causal

    def run(attention: str) -> Whole:
        with closing(Trial(replace(origin, attention=attention))) as trial:
            return trial.run_whole(trial.inputs)

    expected = run(origin.attention).logits
    # transformers' form of torch's attention passes over a soft cap, which a few tokens would not show.
    for attention in (OURS,) if "softcap" in origin.config else (OURS, "sdpa"):
        # A model refuses an attention function, or fails with it, in its own way.
        with suppress(Exception):
            whole = run(attention)
            masks = [x for x in tree_leaves([call[1:] for call in whole.calls]) if isinstance(x, Causal)]
            is_used = attention != OURS or (masks and all(mask.is_as_requested() for mask in masks))
            if is_used and distance(whole.logits, expected) <= CLOSE:
                return replace(origin, attention=attention)
    return origin


def _examine(origin: Origin, trial: Trial) -> Wrapped:
    module: Any = trial.cut.module
    config = {} if origin.factory else module.config.get_text_config().to_dict()
    if dropped := [key for key, value in config.items() if "layerdrop" in key and "encoder" not in key and value]:
        raise Uncuttable(f"{dropped[0]} skips layers at random. Set it to 0 in config.json")
    _check_habits(module, trial)
    module.train()
    has_dropout = _draws_at_random(trial, always_draws=any("layerdrop" in key for key in config))
    plan = getattr(module, "tp_plan", None) if origin.factory else module.config.get_text_config().base_model_tp_plan
    try:
        if has_dropout and not trial.passes_the_stream_on():
            raise Uncuttable(
                "in training it changes the stream between its layers, or passes them by. Keep dropout in them"
            )
        module.train(not has_dropout)
        anatomy, whole = trial.dissect(plan or {}, bool(config.get("residual_in_fp32")))
    except Uncuttable:
        raise
    except Exception as error:  # It is not our code.
        raise Uncuttable(
            f"it runs whole, and cut apart it fails with {describe_error(error)}. {USUAL_CAUSES}"
        ) from error
    if all(member.rule == "frozen" for members in _members(anatomy) for member in members):
        raise InputError(f"{origin.name} has no parameter that requires a gradient.")

    rows = len(trial.weights[anatomy.vocabulary.embedding]) if anatomy.vocabulary else whole.logits.shape[-1]
    limit = getattr(module if origin.factory else module.config.get_text_config(), "max_position_embeddings", None)
    max_positions = limit if isinstance(limit, int) and limit > 0 else _USUAL_POSITIONS
    return Wrapped(
        origin,
        anatomy,
        layers=len(anatomy.layers),
        hidden=whole.streams[0].numel() // trial.inputs.ids.numel(),
        vocab=min(rows, whole.logits.shape[-1]),
        max_positions=max_positions,
        has_dropout=has_dropout,
        cp_obstacle=token_fault(trial, max_positions if limit else TOKENS),
        remarks=tuple(_remarks(trial, anatomy, whole, config)),
        balance_loss_weight=config.get("router_aux_loss_coef") or 0.0,
    )


def _check_habits(module: torch.nn.Module, trial: Trial) -> None:
    if any(isinstance(each, OptimizedModule) for each in module.modules()):
        raise Uncuttable("it is compiled already. Return it uncompiled, and use train.compile")
    for name, param in trial.cut.originals.items():
        if param._backward_hooks or param._post_accumulate_grad_hooks:
            raise Uncuttable(f"{name} has a gradient hook, which would never be called")


@torch.no_grad()
def _draws_at_random(trial: Trial, always_draws: bool) -> bool:
    """A rare draw may not show in the logits. But transformers draws for a layer drop even where that is 0."""
    start, pythons = torch.get_rng_state(), random.getstate()
    first = trial.run_whole(trial.inputs).logits
    has_drawn = not torch.equal(start, torch.get_rng_state())
    trial.check_state()
    if has_drawn and always_draws:
        has_drawn = distance(trial.run_whole(trial.inputs).logits, first) > 0
    torch.set_rng_state(start)
    again = trial.run_whole(trial.inputs).logits
    if random.getstate() != pythons or EXACT < distance(again, first) < math.inf:
        raise Uncuttable("it keeps state between calls, or draws from another generator than torch's default one")
    return has_drawn


def _members(anatomy: Anatomy) -> list[tuple[Any, ...]]:
    return [anatomy.embedding, *(kind.members for kind in anatomy.layers), anatomy.head]


def _remarks(trial: Trial, anatomy: Anatomy, whole: Whole, config: Mapping[str, Any]) -> Iterator[tuple[bool, str]]:
    changed = trial.inputs.ids.clone()
    changed[0, -1], changed[1] = changed[0, -1] ^ 1, changed[1].flip(0)
    with torch.no_grad():
        earlier = trial.run_whole(Inputs(changed)).logits[0, :-1]
    if distance(earlier, whole.logits[0, :-1]) > 10 * EXACT:
        yield (
            True,
            "A token's logits depend on later tokens or on other sequences, so the model is not a causal one.",
        )
    sparse = [kind.sparse for kind in anatomy.layers if kind.sparse]
    names = (member.name for kind in anatomy.layers if not kind.sparse for member in kind.members)
    if config and any("expert" in name or "router" in name for name in names):
        yield True, "The experts are not transformers' common module, so nothing balances them, and ep is not possible."
    elif config.get("router_aux_loss_coef") and not all(kind.has_scores for kind in sparse):
        yield True, "The loss that balances the experts is not added: only the cross-entropy is trained."
    elif trial.cut.returns_a_loss:
        yield True, "The module returns a loss of its own, which is not added: only the cross-entropy is trained."
    if idle := [member.name for members in _members(anatomy) for member in members if member.rule == "adam"]:
        yield False, f"No gradient reached {idle[0]} and {len(idle) - 1} more in a trial, so they get no weight decay."
    used = {member.name for member in (*anatomy.embedding, *anatomy.head)}
    if unused := [name for name in trial.cut.originals if name not in used and not name.startswith(anatomy.prefixes)]:
        size = sum(trial.cut.originals[name].numel() for name in unused)
        yield False, f"Text does not reach {size:,} parameters, from {unused[0]} on. They go into the export unchanged."
    if not anatomy.vocabulary:
        yield False, "The model's output layer is not a plain one, so a micro-batch's logits exist whole."
