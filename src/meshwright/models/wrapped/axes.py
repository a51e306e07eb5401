"""Trials of whether a module can be split over tokens or over channels, and of how long a sequence it takes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from meshwright.comm.group import Pending
from meshwright.config.imports import describe_error
from meshwright.models.wrapped.anatomy import LayerKind
from meshwright.models.wrapped.block_specs import split_dim
from meshwright.models.wrapped.cut import Call, Cut, Inputs, Reached, adopt_linears, call_layer
from meshwright.models.wrapped.skeleton import build_skeleton
from meshwright.models.wrapped.specimen import CLOSE, CPU, TOKENS, distance, on_one_rank, random_inputs, random_weights
from meshwright.models.wrapped.trial import Trial
from meshwright.parallel.attention import Form

if TYPE_CHECKING:
    from meshwright.models.wrapped.spec import Wrapped


def token_fault(trial: Trial, max_positions: int) -> str | None:
    """Why context parallelism and the document mask would be wrong.

    With attention replaced by something that looks at one token, a token's logits must follow from its id and its
    position alone: not from its neighbours, its place in the tensor, or the largest position there.
    """
    uses = []

    def tokenwise(q: Tensor, k: Tensor, v: Tensor, form: Form) -> Tensor:
        uses.append(form)
        k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], dim=2) for x in (k, v))
        # No score would do: a rotation by the token's own position cancels in it.
        return v + (q + k).mean(-1, keepdim=True).tanh()

    ids, order = trial.inputs.ids, torch.tensor([9, 10, 11, 0, 1, 2, 7, 4])
    far = order.where(order != 11, max(TOKENS, max_positions) - 1)
    with torch.no_grad(), on_one_rank(stand_in=tokenwise):
        expected = trial.run_whole(Inputs(ids)).logits[:, order]
        if not uses:
            return "its attention, if it has any, is not Meshwright's"
        try:
            near, stretched = (
                trial.run_whole(Inputs(ids[:, order], at.expand(len(ids), -1))).logits for at in (order, far)
            )
        except Exception as error:  # It is not our code.
            return f"it does not take position_ids ({describe_error(error)})"
    if distance(near, expected) > CLOSE:
        return (
            "its tokens also meet outside Meshwright's attention, as in a recurrent layer or another attention "
            "function, or it does not go by position_ids"
        )
    if distance(stretched[:, 3:], expected[:, 3:]) > CLOSE:
        return "its position encoding depends on the length of the sequence"
    return None


def length_fault(model: "Wrapped", seq_len: int) -> str | None:
    """A table of positions is the usual limit."""
    try:
        with torch.no_grad():
            cut_of(model).prologue(random_inputs(model.vocab, 1, seq_len))
    except Exception as error:  # It is not our code.
        return describe_error(error)
    return None


def tensor_fault(model: "Wrapped", tp: int) -> str | None:
    """Why the model's plan does not give the unsplit layers' results on that many ranks."""
    kinds = model.anatomy.layers
    if not any(kind.splits for kind in kinds):
        return "it declares no plan for tensor parallelism. Use tp=1"
    for kind in dict.fromkeys(kinds):
        for member in kind.members:
            if (dim := split_dim(kind, member)) is not None and member.shape[dim] % tp:
                return f"{tp} does not divide the {member.shape[dim]} channels of {member.name}"
    cut = cut_of(model)
    with torch.no_grad():
        x, calls = cut.prologue(random_inputs(model.vocab))
        x = torch.randn(x.shape, generator=torch.Generator().manual_seed(0))
        for index in map(kinds.index, dict.fromkeys(kinds)):
            try:
                expected, results = _split_results(
                    cut, model.prefix(index + 1), kinds[index], index, x, calls[index], tp
                )
            except Exception as error:  # It is not our code.
                return f"layer {index} fails when its plan splits it {tp} ways, with {describe_error(error)}"
            if any(distance(result - x, expected - x) > CLOSE for result in results):
                return f"layer {index} gives another result when its plan splits it {tp} ways"
    return None


def cut_of(model: "Wrapped") -> Cut:
    return Cut.along(model.anatomy, build_skeleton(model.origin).module.eval(), model.origin, CPU, torch.float32)


class _Replay:
    """A tensor group in one thread. It answers the collectives whose terms it knows, and stops the rank at the next."""

    def __init__(self, terms: Sequence[Tensor]) -> None:
        self._terms = iter(terms)

    def all_gather(self, part: Tensor, purpose: str) -> Pending:
        if (terms := next(self._terms, None)) is None:
            raise Reached(part)
        return Pending(terms.clone())

    def all_reduce(self, tensor: Tensor, purpose: str) -> Pending:
        return Pending(self.all_gather(tensor[None], purpose).wait().sum(0))


def _split_results(
    cut: Cut, prefix: str, kind: LayerKind, index: int, x: Tensor, call: Call, tp: int
) -> tuple[Tensor, list[Tensor]]:
    """The unsplit layer's output, and each rank's. In every round, all ranks get one collective further."""
    layer, weights = cut.layers[index], random_weights(cut, [prefix + member.name for member in kind.members])
    dims = {prefix + member.name: split_dim(kind, member) for member in kind.members}
    if kind.sparse:
        # No plan splits the experts, and for each rank in turn they would take most of the time.
        experts = layer.get_submodule(kind.sparse.module)
        experts.forward = lambda x, choice, shares: x.tanh() * shares.sum(1, keepdim=True)
    with cut.bound(weights), on_one_rank():
        expected = call_layer(layer, x, call)
    known: list[Tensor] = []
    while True:
        results, terms = [], []
        for rank in range(tp):
            own = {name: w if dims[name] is None else w.chunk(tp, dims[name] or 0)[rank] for name, w in weights.items()}
            adopt_linears(layer, kind, tp, rank)
            group: Any = _Replay(known)
            try:
                with cut.bound(own), on_one_rank(group):
                    results.append(call_layer(layer, x, call))
            except Reached as reached:
                terms.append(reached.args[0])
        if not terms:
            return expected, results
        known.append(torch.cat(terms))
