"""A wrapped module's blocks on a rank. Autograd runs inside each, and never from one block to the next."""

import functools
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor, nn
from torch.nn import functional

from meshwright.errors import RunError
from meshwright.models.wrapped.block_specs import LayerSpec
from meshwright.models.wrapped.cut import Call, Cut, Inputs, Reached, adopt_adapted, adopt_linears, call_layer
from meshwright.models.wrapped.experts import AdoptedExperts, SparseCall
from meshwright.models.wrapped.skeleton import build_skeleton
from meshwright.models.wrapped.spec import Wrapped
from meshwright.ops.choice import CHOICE
from meshwright.ops.device import to_device
from meshwright.ops.fusion import compile_with_autograd, current_interceptor
from meshwright.parallel.autograd import Frame, Tape, current_frame, within
from meshwright.parallel.block import DeferredWgrads, MicroBatch, Rank
from meshwright.parallel.vocabulary import IGNORED, VocabularyParallel
from meshwright.parallel.weight import Weight
from meshwright.spec.partition import zigzag_positions

COMPILED_LAYERS = "wrapped layers"
# A scan that is written as a loop over positions would take the compiler hours.
_MOST_COMPILED_KERNELS = 500


class _Module:
    """The skeleton that a rank's blocks share."""

    def __init__(self, rank: Rank) -> None:
        assert isinstance(rank.model, Wrapped)
        self.model, self._mesh = rank.model, rank.mesh
        skeleton = build_skeleton(self.model.origin, rank.dtype).module
        skeleton.load_state_dict(rank.read_buffers(), strict=False)
        self.cut = Cut.along(self.model.anatomy, skeleton, self.model.origin, rank.mesh.device, rank.dtype)
        self.cut.originals.clear()
        self._latest: tuple[MicroBatch, list[Call]] | None = None

    def inputs(self, batch: MicroBatch) -> Inputs:
        ids, ring = batch.tokens.view(len(batch.rows), -1), self._mesh.cp
        if batch.documents or ring.size == 1:
            return Inputs(ids, batch.documents.positions if batch.documents else None)
        positions = torch.tensor(zigzag_positions(batch.seq_len, ring.size, ring.index))
        return Inputs(ids, to_device(positions, ids.device).expand_as(ids))

    def set_mode(self, batch: MicroBatch) -> None:
        if self.cut.module.training != (training := batch.step is not None and self.model.trains_with_dropout):
            self.cut.module.train(training)

    def calls(self, batch: MicroBatch, known: list[Call] | None = None) -> list[Call]:
        """Every layer's arguments. The embedding has them in passing, and a later stage works them out."""
        if known is None and (self._latest is None or self._latest[0] is not batch):
            self.set_mode(batch)
            with torch.no_grad():
                known = self.cut.prologue(self.inputs(batch))[1]
        self._latest = self._latest if known is None else (batch, known)
        assert self._latest is not None
        return self._latest[1]


class _UseWeights(torch.autograd.Function):
    """It hands a block its parameters, and their gradients to the buckets. No leaf then keeps gathered weights."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, weights: Sequence[tuple[Weight, tuple[int, ...]]]) -> tuple[Tensor, ...]:
        ctx.weights = weights
        ctx.set_materialize_grads(False)
        return anchor.clone(), *(weight.value.view(shape).detach() for weight, shape in weights)

    @staticmethod
    def backward(ctx: Any, _: Tensor | None, *grads: Tensor | None) -> tuple[None, None]:
        deferred = current_frame().deferred
        for (weight, shape), grad in zip(ctx.weights, grads, strict=True):
            if grad is not None and deferred is not None and len(shape) > 1:
                deferred.append(functools.partial(weight.add_grad, grad))
            elif grad is not None:
                weight.add_grad(grad.reshape(shape or 1))
        return None, None


class _Graph(NamedTuple):
    x: Tensor | None
    y: Tensor


class _ModuleBlock:
    def __init__(self, rank: Rank, index: int) -> None:
        self._rank, self._index, self._shared, mesh = rank, index, rank.shared(_Module), rank.mesh
        self._model, self._cut = self._shared.model, self._shared.cut
        self._params = {param.name: param for param in self._model.params(index, mesh.tp.size, mesh.tp.index)}
        own = [param for name, param in self._params.items() if name not in self._model.anatomy.vocabulary_params]
        own = [param for param in own if not (param.is_expert or param.is_adapter)]
        held = {param.name: (rank.parameters.weight(param.name), param.held_shape) for param in own}
        self._trained = {name: each for name, each in held.items() if not each[0].is_frozen}
        self._frozen = {name: each for name, each in held.items() if each[0].is_frozen}
        self._freed = [weight for weight, shape in held.values() if len(shape) > 1 and mesh.layout.zero_in_effect == 3]
        self._anchor = torch.zeros((), dtype=rank.dtype, device=mesh.device, requires_grad=True)
        self._linears: list[nn.Module] = []
        self._linear_weights: list[Weight] = []

    def _frame(self, batch: MicroBatch, **more: Any) -> Frame:
        rank = self._rank
        groups = {"tp": rank.mesh.tp, "cp": rank.mesh.cp}
        return Frame(groups, rank.masks, batch.documents, rank.tensor.gemm, self._linear_weights, **more)

    @contextmanager
    def _running(self, batch: MicroBatch, **more: Any) -> Iterator[None]:
        """For a forward pass. Inside, the module has this block's parameters."""
        self._shared.set_mode(batch)
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(batch.step is not None))
            token, *values = _UseWeights.apply(self._anchor, list(self._trained.values()))
            frozen = {name: weight.value.view(shape) for name, (weight, shape) in self._frozen.items()}
            stack.enter_context(self._cut.bound(dict(zip(self._trained, values, strict=True)) | frozen))
            stack.enter_context(within(self._frame(batch, **more)))
            for linear in self._linears:
                linear.__dict__["token"] = token
            if self._freed:
                stack.enter_context(_saving_no_weights(self._freed))
            if self._model.has_dropout and batch.step is not None:
                stack.enter_context(self._seeded(batch))
            yield

    @contextmanager
    def _seeded(self, batch: MicroBatch) -> Iterator[None]:
        """The same masks on a resume, in recomputation, and on all ranks of a tensor group."""
        device, where = self._rank.mesh.device, (batch.step, self._index, batch.rows.start, self._rank.mesh.cp.index)
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        state = generator.get_state()
        generator.manual_seed(xxhash.xxh3_64_intdigest(f"{self._rank.seed}/{where}".encode()))
        yield
        generator.set_state(state)

    def _backward(self, graph: _Graph, dy: Tensor | None, batch: MicroBatch, **more: Any) -> Tensor | None:
        if not graph.y.requires_grad:
            return None
        with within(self._frame(batch, **more)):
            leaves = [self._anchor] if graph.x is None else [self._anchor, graph.x]
            return torch.autograd.grad(graph.y, leaves, dy, allow_unused=True)[-1]

    def _table(self, name: str, **form: Any) -> VocabularyParallel:
        return VocabularyParallel(self._rank.tensor, self._rank.weight(name), self._params[name].box.rows, **form)


def _saving_no_weights(weights: Sequence[Weight]) -> torch.autograd.graph.saved_tensors_hooks:
    """A saved view of a weight would keep the gathered bucket alive, which ZeRO-3 frees and gathers anew."""
    owners = {weight.value.untyped_storage()._cdata: weight for weight in weights}

    def pack(x: Tensor) -> Any:
        owner = owners.get(x.untyped_storage()._cdata)
        return x.detach() if owner is None else (owner, x.shape, x.stride(), x.storage_offset())

    def unpack(kept: Any) -> Tensor:
        return kept if isinstance(kept, Tensor) else kept[0].value.as_strided(*kept[1:])

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


class Embedding(_ModuleBlock):
    def forward(self, x: Tensor, batch: MicroBatch) -> tuple[Tensor, Any]:
        vocabulary, lookups = self._model.anatomy.vocabulary, []

        def look_up(ids: Tensor, table: Tensor, padding_idx: int | None = None, **_: Any) -> Tensor:
            assert vocabulary is not None
            rows = self._table(vocabulary.embedding).embed(ids.flatten()).requires_grad_(batch.step is not None)
            lookups.append((rows, ids.flatten(), None if padding_idx is None else padding_idx % len(table)))
            # The module may add to it in place.
            return rows.view(*ids.shape, -1).clone()

        with self._running(batch):
            hooks = {(functional.embedding, vocabulary.embedding): look_up} if vocabulary else {}
            y, calls = self._cut.prologue(self._shared.inputs(batch), hooks)
            y = y.to(torch.float32 if self._model.fp32_stream else self._rank.dtype).contiguous()
        self._shared.calls(batch, calls)
        rows, *lookup = lookups[0] if lookups else (None,)
        return y.detach(), (_Graph(rows, y), lookup)

    def backward(self, dy: Tensor, saved: Any, batch: MicroBatch, deferred: DeferredWgrads | None) -> Tensor:
        graph, lookup = saved
        drows = self._backward(graph, dy, batch)
        if vocabulary := self._model.anatomy.vocabulary:
            assert drows is not None
            drows = self._rank.mesh.tp.all_reduce(drows.contiguous(), "embedding").wait()
            self._table(vocabulary.embedding).embed_backward(drows, *lookup)
        return dy.new_empty(0)


class _Input(NamedTuple):
    """What recomputation starts from."""

    x: Tensor
    call: Call
    tape: Tape | None
    sparse: SparseCall | None


class Layer(_ModuleBlock):
    def __init__(self, spec: LayerSpec, rank: Rank, index: int) -> None:
        super().__init__(rank, index)
        self._layer, self._first_of_kind = self._cut.layers[index - 1], spec.first
        tp, prefix = rank.mesh.tp, self._model.prefix(index)
        self._linears = [*adopt_linears(self._layer, spec.kind, tp.size, tp.index)]
        self._linear_weights = [rank.weight(f"{prefix}{name}.weight") for name in spec.kind.linears]
        for adapter in self._model.tuning_of(index).adapters:
            if not (adapter.is_of_experts or adapter.target in spec.kind.linears):
                module = self._layer.get_submodule(adapter.target)
                self._linears.append(adopt_adapted(module, len(self._linears), adapter.is_transposed))
                self._linear_weights.append(rank.weight(*adapter.under(prefix).weights))
        self._experts = AdoptedExperts(self._layer, spec.kind.sparse, rank, index) if spec.kind.sparse else None
        trace = spec.trace(rank.seq_len)
        self._pays_to_compile = trace.is_static and trace.kernels <= _MOST_COMPILED_KERNELS

    @property
    def _compiles(self) -> bool:
        return self._pays_to_compile and CHOICE.compiles_on(self._rank.mesh.device) and CHOICE.allows(COMPILED_LAYERS)

    def forward(self, x: Tensor, batch: MicroBatch) -> tuple[Tensor, _Graph | _Input]:
        call, recompute = self._shared.calls(batch)[self._index - 1], self._rank.mesh.layout.recompute
        if self._compiles and (intercept := current_interceptor()):
            # Both follow one routing, which rounding could else turn.
            shared = self._experts.new_call(batch, is_check=True) if self._experts else None
            plain, compiled = (functools.partial(self._both_ways, call, batch, shared, each) for each in (False, True))
            intercept(COMPILED_LAYERS, plain, compiled)(x, self._first_of_kind)
        tape: Tape | None = defaultdict(deque) if recompute == "selective" and batch.step is not None else None
        # The pass that keeps nothing makes a graph too, so that it runs the same kernels as the one that is kept.
        sparse = self._experts.new_call(batch) if self._experts else None
        graph = self._graph(x, call, batch, sparse, self._compiles and batch.step is not None, tape=tape)
        return graph.y.detach(), graph if recompute == "none" else _Input(x, call, tape, sparse)

    def backward(
        self, dy: Tensor, saved: _Graph | _Input, batch: MicroBatch, deferred: DeferredWgrads | None
    ) -> Tensor:
        if isinstance(saved, _Input):
            saved = self._graph(saved.x, saved.call, batch, saved.sparse, self._compiles, tape=saved.tape, replays=True)
        dx = self._backward(saved, dy, batch, deferred=deferred, reuses_buffers=self._compiles)
        return torch.zeros_like(dy) if dx is None else dx.contiguous()

    def _graph(
        self, x: Tensor, call: Call, batch: MicroBatch, sparse: SparseCall | None, compiled: bool, **more: Any
    ) -> _Graph:
        x = x.detach().requires_grad_(batch.step is not None)
        if self._experts:
            self._experts.call = sparse
        with self._running(batch, **more), self._cut.autocast():
            y = (compile_with_autograd(call_layer) if compiled else call_layer)(self._layer, x, call)
            return _Graph(x, y.contiguous())

    def _both_ways(
        self, call: Call, batch: MicroBatch, sparse: SparseCall | None, compiled: bool, x: Tensor, kind: int
    ) -> list[Tensor]:
        """For the self-check: the output and the input's gradient. Compiled dropout draws other masks."""
        graph = self._graph(x, call, batch, sparse, compiled)
        assert graph.x is not None
        with within(self._frame(batch, deferred=[])):
            results = [graph.y.detach(), *torch.autograd.grad(graph.y, [graph.x], x.flip(0))]
        return [result.isfinite() for result in results] if self._model.has_dropout else results


class OutputHead(_ModuleBlock):
    def loss(self, x: Tensor, batch: MicroBatch) -> Tensor:
        with self._running(batch):
            result, output = self._forward(x, batch)
            return output.loss(result, batch.labels) if output else result

    def loss_and_gradient(self, x: Tensor, batch: MicroBatch, scale: float) -> tuple[Tensor, Tensor]:
        x = x.detach().requires_grad_()
        with self._running(batch):
            result, output = self._forward(x, batch)
        if output:
            loss, grad = output.loss_and_gradient(result.detach(), batch.labels, scale)
        else:
            loss, grad = result.detach(), torch.full_like(result, scale)
        # Every tensor rank has the whole gradient here, and hands on an equal term of it.
        dx = self._backward(_Graph(x, result), grad.div_(self._rank.mesh.tp.size), batch)
        assert dx is not None
        return loss, dx.contiguous()

    def _forward(self, x: Tensor, batch: MicroBatch) -> tuple[Tensor, VocabularyParallel | None]:
        """The output layer's input and that layer, or where the module runs it, the summed loss."""
        inputs, vocabulary = self._shared.inputs(batch), self._model.anatomy.vocabulary
        if vocabulary is None:
            logits = self._cut.epilogue(inputs, x).flatten(0, 1).float()
            losses = functional.cross_entropy(logits, batch.labels, ignore_index=IGNORED, reduction="none")
            total = losses.sum(dtype=torch.float64)
            if (z_loss := self._rank.z_loss) and batch.step is not None:
                squares = (logits.logsumexp(1).square() * (batch.labels != IGNORED)).sum(dtype=torch.float64)
                z_loss.total.add_(squares.detach())
                # It adds to the gradient, and not to the value.
                total = total + z_loss.weight * (squares - squares.detach())
            return total, None

        def stop(hidden: Tensor, *_: Any, **__: Any) -> Tensor:
            raise Reached(hidden)

        try:
            self._cut.epilogue(inputs, x, {(functional.linear, vocabulary.output): stop})
        except Reached as reached:
            bias = self._rank.parameters.weight(vocabulary.bias) if vocabulary.bias else None
            form = {"bias": bias, "scale": vocabulary.scale, "cap": vocabulary.cap, "z_loss": self._rank.z_loss}
            output = self._table(vocabulary.output, **form)
            return reached.args[0].flatten(0, 1).to(self._rank.dtype).contiguous(), output
        raise RunError(f"{self._model.origin.name} does not call its output layer as it did in fp32 on the CPU.")
