"""A sparse decoder layer: attention, then x + dropout(experts(norm(x))), forward and backward."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from torch import Tensor

from meshwright.models.llama.blocks import LayerParts
from meshwright.models.llama.layer import BranchSaved
from meshwright.models.llama.spec import MLP_NORM
from meshwright.models.moe.spec import SHARED_GATE, SparseLayerSpec
from meshwright.ops.gemm import pad_rows
from meshwright.ops.norm import Update, add_branch, add_branch_backward
from meshwright.ops.routing import add_gated, add_gated_backward, routing_weights, routing_weights_backward, sum_copies
from meshwright.ops.swiglu import swiglu, swiglu_backward
from meshwright.parallel.block import DeferredWgrads, MicroBatch, Rank
from meshwright.parallel.experts import GroupedLinear, RoutedExperts, WaveSaved
from meshwright.parallel.routing import Routed, Routing
from meshwright.parallel.tensor import DeferredWgrad, TensorParallel
from meshwright.parallel.weight import Weight


def _score(x: Tensor, weight: Weight) -> Tensor:
    """A narrow linear layer in fp32, whole on every tensor rank."""
    return x.float() @ weight.fp32_value().t()


def _score_backward(
    dy: Tensor, x: Tensor, weight: Weight, deferred: DeferredWgrads | None, share: float = 1.0
) -> Tensor:
    wgrad = partial(weight.add_grad, dy.t() @ x.float(), share)
    wgrad() if deferred is None else deferred.append(wgrad)
    return dy @ weight.fp32_value()


class _SharedSaved(NamedTuple):
    projected: Tensor
    mixed: Tensor | None
    output: Tensor
    gate: Tensor


@dataclass(frozen=True)
class SharedExpert:
    """A gated MLP that every token passes, times a sigmoid of its own. The tensor group splits it like a dense one."""

    up: Weight
    down: Weight
    gate: Weight
    tensor: TensorParallel
    selective_recompute: bool

    def forward(self, normed: Tensor, tokens: int) -> _SharedSaved:
        mixed = swiglu(projected := self.tensor.column(normed, self.up, tokens))
        output, gate = self.tensor.row(mixed, self.down), _score(normed, self.gate)
        return _SharedSaved(projected, None if self.selective_recompute else mixed, output, gate)

    def backward(
        self,
        dy: Tensor,
        normed: Tensor,
        saved: _SharedSaved,
        wgrads: list[DeferredWgrad] | None,
        deferred: DeferredWgrads | None,
    ) -> Tensor:
        grad, dgate = add_gated_backward(dy, saved.output, saved.gate)
        mixed = swiglu(saved.projected) if saved.mixed is None else saved.mixed
        grad = swiglu_backward(self.tensor.row_backward(grad, mixed, self.down, wgrads), saved.projected)
        grad = self.tensor.column_backward(grad, normed, self.up, wgrads)
        return grad.add_(_score_backward(dgate, normed, self.gate, deferred, self.tensor.stream_grad_share))


class _Saved(NamedTuple):
    attention: BranchSaved
    x: Tensor
    scale: Tensor
    normed: Tensor | None
    logits: Tensor
    routed: Routed
    waves: list[WaveSaved]
    shared: _SharedSaved | None


class _Input(NamedTuple):
    """What full recomputation starts from."""

    x: Tensor
    routed: Routed


class SparseLayer:
    def __init__(self, spec: SparseLayerSpec, rank: Rank, index: int) -> None:
        model, parts = spec.model, LayerParts(spec, rank, index)
        self._model, self._parts, self._index, self._tensor = model, parts, index, rank.tensor
        self._attention, self._norm, self._router = parts.attention(), parts.norm(MLP_NORM), parts.weight(model.router)
        self._routing = rank.shared(Routing)
        up, down = (GroupedLinear(parts.weight(name)) for name in (model.gate_up, model.down))
        self._experts, self._shared = RoutedExperts(up, down, parts.selective), None
        for shared in spec.branches(rank.mesh.tp.size, rank.mesh.tp.index)[1:]:
            matrices = parts.linear(*shared.columns).weight, parts.linear(shared.row).weight
            self._shared = SharedExpert(*matrices, parts.weight(SHARED_GATE), rank.tensor, parts.selective)

    def forward(self, x: Tensor | Update, batch: MicroBatch) -> tuple[Tensor | Update, list[_Saved | _Input]]:
        copies, saved = self._until_the_sum(x, batch, None)
        assert copies is not None
        output = self._as_stream(sum_copies(copies, saved.routed.dispatch.places), batch)
        if saved.shared:
            output = add_gated(output, saved.shared.output, saved.shared.gate)
        dropout = self._parts.positions.dropout(batch, self._parts.prefix + "mlp")
        update = Update(saved.x, output, None, dropout, self._model.residual_multiplier)
        kept = _Input(saved.attention.x, saved.routed) if self._parts.keeps_only_input else saved
        return update if self._parts.feeds_a_layer else add_branch(*update), [kept]

    def backward(
        self, dy: Tensor, saved: list[_Saved | _Input], batch: MicroBatch, deferred: DeferredWgrads | None
    ) -> Tensor:
        """`saved` is emptied, so that each tensor can go after its last use."""
        own = saved.pop()
        if isinstance(own, _Input):
            own = self._until_the_sum(own.x, batch, own.routed)[1]
        wgrads: list[DeferredWgrad] | None = None
        if deferred is not None:
            deferred.append(partial(self._tensor.add_deferred, wgrads := []))
        dy = self._norm.backward(self._experts_backward(dy, own, batch, wgrads, deferred), own.x, own.scale, dy)[0]
        attention, branch = own.attention, self._attention
        del own
        return branch.norm.backward(
            branch.backward(dy, dy, attention, batch, wgrads), attention.x, attention.scale, dy
        )[0]

    def _until_the_sum(
        self, x: Tensor | Update, batch: MicroBatch, earlier: Routed | None
    ) -> tuple[Tensor | None, _Saved]:
        """The experts' results, unless this recomputes an `earlier` routing."""
        mixed, attention = self._attention.column_parallel(x, batch)
        stream, normed, scale = self._norm.before_gemm(self._attention.row_parallel(mixed, attention, batch))
        assert isinstance(normed, Tensor)
        routing, own = self._routing, self._own(normed, batch)
        logits = _score(own, self._router)
        routed = earlier or routing.route(
            self._index, batch, routing.choose(self._index, batch, logits, partial(logits.softmax, 1))
        )
        weights = routing_weights(logits, routed.dispatch.choice, self._model.renormalizes)
        sent = self._experts.send(own, weights, routed.dispatch)
        shared = self._shared.forward(normed, len(batch.tokens)) if self._shared else None
        if earlier:
            copies, waves = None, self._experts.recompute(sent, routed.dispatch)
        else:
            copies, waves = self._experts.forward(sent, routed.dispatch)
        kept = None if self._parts.selective else normed
        return copies, _Saved(attention, stream, scale, kept, logits, routed, waves, shared)

    def _experts_backward(
        self,
        dy: Tensor,
        saved: _Saved,
        batch: MicroBatch,
        wgrads: list[DeferredWgrad] | None,
        deferred: DeferredWgrads | None,
    ) -> Tensor:
        """As far as the gradient of the norm's output."""
        model, dispatch, logits = self._model, saved.routed.dispatch, saved.logits
        dropout = self._parts.positions.dropout(batch, self._parts.prefix + "mlp")
        if dropout is not None or model.residual_multiplier != 1:
            dy = add_branch_backward(dy, dropout, model.residual_multiplier)
        arriving = dispatch.send_tokens(self._own(dy, batch), "results' gradients")
        normed = self._norm.forward(saved.x).value if saved.normed is None else saved.normed
        shared = None
        if self._shared and saved.shared:
            shared = self._shared.backward(dy, normed, saved.shared, wgrads, deferred)
        own = self._own(normed, batch)
        dx, dweights = self._experts.backward(arriving, own, dispatch, saved.waves, deferred)
        dscores = self._routing.balance_gradient(saved.routed, batch, partial(logits.softmax, 1))
        dlogits = routing_weights_backward(dweights, logits, dispatch.choice, model.renormalizes, dscores)
        dx = self._as_stream(dx.add_(_score_backward(dlogits, own, self._router, deferred)), batch)
        return dx if shared is None else shared.add_(dx)

    def _own(self, stream: Tensor, batch: MicroBatch) -> Tensor:
        """The rows that this rank routes."""
        if self._tensor.is_split:
            return stream[: self._tensor.own_tokens(len(batch.tokens))]
        return self._routing.own(stream)

    def _as_stream(self, own: Tensor, batch: MicroBatch) -> Tensor:
        share, tokens = self._routing.share, len(batch.tokens)
        padded = pad_rows(own, share.stream_rows(tokens))
        return padded if self._tensor.is_split else share.gather(padded, "layers").wait()[:tokens]
