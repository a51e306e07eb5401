"""Finding where a module can be cut, and checking on a few tokens that the cut computes what the whole module does."""

import math
import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, get_args

import torch
import xxhash
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from meshwright.models.wrapped.anatomy import Anatomy, LayerKind, Member, Origin, SparseKind, Split, Vocabulary
from meshwright.models.wrapped.cut import Call, Cut, Inputs, call_layer, stream_of
from meshwright.models.wrapped.find_experts import find_experts
from meshwright.models.wrapped.skeleton import build_skeleton
from meshwright.models.wrapped.specimen import CPU, EXACT, distance, random_inputs, random_weights

_MOST_RUN_ELEMENTS = 5 * 10**8
"""In a larger model of transformers only the first two layers of each kind run. The others pass their input on."""
USUAL_CAUSES = (
    "The usual causes are an operation between the layers, a path around them, a second result or shared state "
    "of a layer, and torch.utils.checkpoint (use layout.recompute)"
)
_FEWEST_IDS = 64
_COMPARED_ELEMENTS = 4096
_TOWER = re.compile("vision|visual|image|audio")
_OLD_STYLES = {"colwise_rep": "colwise_gather_output", "rowwise_rep": "rowwise_split_input"}


class Uncuttable(Exception):
    """The message says what the module does that the cut cannot."""


class Whole(NamedTuple):
    """A run of the uncut module."""

    logits: Tensor
    streams: list[Tensor]
    calls: list[Call]


class Trial:
    def __init__(self, origin: Origin) -> None:
        module = build_skeleton(origin).module.eval()
        self.aliases = _aliases(module)
        self.prefixes = _find_stack(module)
        self.cut = cut = Cut(module, origin, CPU, torch.float32)
        self._buffers = tuple(name for name in module.state_dict() if self.aliases.get(name, name) not in cut.originals)
        self._results = [0] * len(self.prefixes)
        cut.stand_in_for(self.prefixes, self._results)
        self._owned = [[name for name in cut.originals if name.startswith(prefix)] for prefix in self.prefixes]
        self._designs = [_design_of(layer) for layer in cut.layers]
        # A user's layers may differ in any way, so all of them run.
        self._samples = list(range(len(self.prefixes))) if origin.factory else self._choose_samples()
        skipped = {name for index, own in enumerate(self._owned) if self._samples[index] != index for name in own}
        self.weights = random_weights(cut, [name for name in cut.originals if name not in skipped])
        tables = [len(each.weight) for each in module.modules() if isinstance(each, nn.Embedding)]
        self.inputs = random_inputs(min(_FEWEST_IDS, max(tables, default=2)))
        self._first_state = self._state()

    def close(self) -> None:
        """The stubs make a cycle, which would keep the weights until Python's collector runs."""
        self.weights.clear()
        self.cut.originals.clear()

    def _state(self) -> dict[str, Tensor]:
        """The first elements of all that a checkpoint would have to hold."""
        held = {name: x for name, x in self.cut.module.named_buffers() if name in self._buffers} | self.weights
        held = {name: x[0] if x.ndim == 3 and not x.is_contiguous() else x for name, x in held.items()}
        return {name: x.detach().flatten()[:_COMPARED_ELEMENTS].clone() for name, x in held.items() if not x.is_meta}

    def check_state(self) -> None:
        now = self._state()
        for name, first in self._first_state.items():
            if name not in now or now[name].shape != first.shape or not now[name].allclose(first, 0, 0, equal_nan=True):
                raise Uncuttable(f"it changes its own {name} as it runs")

    def passes_the_stream_on(self) -> bool:
        """Whether each block gets just what the one before it gave. Dropout keeps `dissect` from seeing that."""
        streams, agreements = list[Tensor](), list[bool]()

        def stand_in(index: int, x: Tensor, call: Call) -> Any:
            if index == 0:
                streams.append(x)
            agreements.append(distance(x.flatten(), streams[-1].flatten()) <= EXACT)
            streams.append(torch.randn_like(x, requires_grad=True))
            return self.cut.as_result(index, streams[-1].clone())

        with self.cut.bound(self.weights):
            logits = self.cut.run(self.inputs, stand_in)
        earlier = [x for x in streams[:-1] if x.requires_grad]
        around = torch.autograd.grad(logits.sum(), earlier, allow_unused=True) if earlier else ()
        return all(agreements) and all(gradient is None for gradient in around)

    def _choose_samples(self) -> list[int]:
        """For each layer, itself if it runs, and else a like one that does."""
        sizes = [
            [(name.removeprefix(prefix), self.cut.originals[name].shape) for name in own]
            for prefix, own in zip(self.prefixes, self._owned, strict=True)
        ]
        is_small = sum(shape.numel() for layer in sizes for _, shape in layer) <= _MOST_RUN_ELEMENTS
        kinds = list(zip(self._designs, sizes, strict=True))
        return [n if is_small or kinds[:n].count(kind) < 2 else kinds.index(kind) for n, kind in enumerate(kinds)]

    def run_whole(self, inputs: Inputs) -> Whole:
        streams: list[Tensor] = []
        calls: list[Call] = []

        def run_layer(index: int, x: Tensor, call: Call) -> Any:
            if index != len(calls):
                raise Uncuttable("its layers do not each run once, in order")
            streams.append(x)
            calls.append(call)
            if self._samples[index] != index:
                self._results[index] = self._results[self._samples[index]]
                return self.cut.as_result(index, x)
            layer = self.cut.layers[index]
            result = type(layer).forward(layer, x, *call.args, **call.kwargs)
            self._results[index] = len(result) if isinstance(result, tuple | list) else 0
            if stream_of(result).shape != x.shape or x.numel() % inputs.ids.numel():
                raise Uncuttable("what passes between its layers is not of one size for each token")
            return result

        with self.cut.bound(self.weights):
            logits = self.cut.run(inputs, run_layer)
        if len(calls) < len(self.prefixes):
            raise Uncuttable(
                f"its layers do not each run once: it never calls the module {self.prefixes[len(calls)][:-1]}"
            )
        if not isinstance(logits, Tensor) or logits.shape[:-1] != inputs.ids.shape:
            given = list(logits.shape) if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
            raise Uncuttable(
                f"given only ids of the shape {list(inputs.ids.shape)}, it returns {given}, and not the logits of "
                "every position as [batch, positions, vocabulary]"
            )
        return Whole(logits, streams, calls)

    def dissect(self, tp_plan: Mapping[str, str], fp32_stream: bool) -> tuple[Anatomy, Whole]:
        """Raises Uncuttable, unless the cut gives the whole module's logits and gradient."""
        with _Uses(self.weights) as uses:
            whole = self.run_whole(self.inputs)
        if not whole.logits.nan_to_num(neginf=0.0, nan=math.inf).isfinite().all():
            raise Uncuttable("its logits are not finite with random weights")
        self.check_state()
        if any(isinstance(x, Tensor) and x.requires_grad for x in tree_leaves([call[1:] for call in whole.calls])):
            raise Uncuttable("its layers get more from the weights before them than the one stream")
        if shared := [
            (a, b) for a, b in self.aliases.items() if _layer_of(a, self.prefixes) != _layer_of(b, self.prefixes)
        ]:
            raise Uncuttable(f"{shared[0][0]} is the same parameter as {shared[0][1]}, in another block")

        reached = self._reached(whole.logits)
        with self.cut.bound(self.weights):
            before = self._reached(whole.streams[0])
            after = self._reached(self.cut.epilogue(self.inputs, whole.streams[0].detach()))
        if inside := [name for name in before | after if _layer_of(name, self.prefixes) is not None]:
            raise Uncuttable(f"it uses {min(inside)} outside its layer")
        sparse = {index: self._experts_of(index, whole) for index in dict.fromkeys(self._samples)}
        kinds = tuple(
            self._kind(index, call, reached, tp_plan, sparse[self._samples[index]])
            for index, call in enumerate(whole.calls)
        )
        # The loads and the biases of all layers are one table.
        if len({kind.cost[:2] for kind in sparse.values() if kind}) > 1:
            kinds = tuple(kind._replace(sparse=None) for kind in kinds)
        embedding, head = (self._members([n for n in self.weights if n in end], "", reached) for end in (before, after))
        aliases = tuple(self.aliases.items())
        anatomy = Anatomy(self.prefixes, kinds, embedding, head, None, aliases, self._buffers, fp32_stream)

        noise = torch.randn(whole.logits.shape, generator=torch.Generator().manual_seed(0))
        (gradient,) = torch.autograd.grad(whole.logits, whole.streams[0], noise)
        for each in (self._with_vocabulary(anatomy, uses, whole), anatomy):
            if each and self._cut_agrees(each, whole, noise, gradient):
                return each, whole
        raise Uncuttable(f"cut apart, it does not give the logits and the gradient that it gives whole. {USUAL_CAUSES}")

    def _cut_agrees(self, anatomy: Anatomy, whole: Whole, noise: Tensor, gradient: Tensor) -> bool:
        """Each block runs with only its own weights and with fresh arguments, as on a pipeline stage of its own."""
        cut, vocabulary, weights = self.cut, anatomy.vocabulary, self.weights
        look_up: dict[Any, Any] = {}
        project: dict[Any, Any] = {}
        if vocabulary:
            bias = weights[vocabulary.bias] if vocabulary.bias else None
            look_up[functional.embedding, vocabulary.embedding] = lambda ids, *_, **__: weights[vocabulary.embedding][
                ids
            ]
            project[functional.linear, vocabulary.output] = lambda x, *_, **__: functional.linear(
                x, weights[vocabulary.output], bias
            )

        def own(names: Iterable[str]) -> dict[str, Tensor]:
            return {name: weights[name] for name in names if name not in anatomy.vocabulary_params}

        # Whatever the layers hand each other on the side is then of other tokens, and the last layer runs first.
        self.run_whole(Inputs(self.inputs.ids.flip(1)))
        streams = [x.detach().reshape(self.inputs.ids.numel(), -1) for x in whole.streams]
        with cut.bound(own(member.name for member in anatomy.embedding)):
            if distance(cut.prologue(self.inputs, look_up)[0], streams[0]) > EXACT:
                return False
        dy = None
        for index, layer in reversed(list(enumerate(cut.layers))):
            x, call = streams[index].clone().requires_grad_(), cut.prologue(self.inputs)[1][index]
            if not _are_equal(call, whole.calls[index]):
                return False
            y = x
            if self._samples[index] == index:
                with cut.bound(own(self._owned[index])):
                    y = call_layer(layer, x, call)
            if self._reached(y).difference(self._owned[index]):
                return False
            if dy is None:
                with cut.bound(own(member.name for member in anatomy.head)):
                    y, expected, dy = cut.epilogue(self.inputs, y, project), whole.logits, noise
            else:
                expected = streams[index + 1]
            if distance(y, expected) > EXACT:
                return False
            (dy,) = torch.autograd.grad(y, x, dy)
        return dy is not None and distance(dy, gradient.reshape(dy.shape)) <= EXACT

    def _with_vocabulary(self, anatomy: Anatomy, uses: "_Uses", whole: Whole) -> Anatomy | None:
        """Where the ids are looked up once, and the logits are a linear layer's result, scaled or soft-capped."""
        lookups = [name for name, ids, is_plain in uses.lookups if is_plain and torch.equal(ids, self.inputs.ids)]
        if not lookups or not uses.projections or [name for name, *_ in uses.lookups].count(lookups[0]) > 1:
            return None
        output, bias, shape = uses.projections[-1]
        if shape != whole.logits.shape or [name for name, *_ in uses.projections].count(output) > 1:
            return None

        def logits_of(raw: Tensor) -> Tensor:
            with torch.no_grad():
                return self.cut.epilogue(
                    self.inputs, whole.streams[0], {(functional.linear, output): lambda *_, **__: raw.clone()}
                )

        scale, top = (float(logits_of(torch.full(shape, raw)).median()) for raw in (2.0**-20, 2.0**40))
        scale, cap = scale * 2**20, top if top < 2**20 else None
        ramp = 30 * torch.randn(shape, generator=torch.Generator().manual_seed(0))
        if (
            not scale > 0
            or distance((ramp * scale / cap).tanh() * cap if cap else ramp * scale, logits_of(ramp)) > EXACT
        ):
            return None
        vocabulary = Vocabulary(lookups[0], output, bias, 1.0 if abs(scale - 1) < 1e-6 else scale, cap)
        return anatomy._replace(vocabulary=vocabulary)

    def _experts_of(self, index: int, whole: Whole) -> SparseKind | None:
        layer, x = self.cut.layers[index], whole.streams[index].detach()
        with self.cut.bound(self.weights):
            return find_experts(
                layer, self.inputs.ids.numel(), lambda: call_layer(layer, x.clone(), whole.calls[index])
            )

    def _kind(
        self, index: int, call: Call, reached: set[str], tp_plan: Mapping[str, str], sparse: SparseKind | None
    ) -> LayerKind:
        sample = self._samples[index]
        layer, members = self.cut.layers[sample], self._members(self._owned[sample], self.prefixes[sample], reached)
        vectors, names = [m.name for m in members if len(m.shape) == 1], {member.name for member in members}
        # A subclass with a forward of its own, or a parametrized weight, is left to autograd.
        linears = [n for n, each in layer.named_modules() if type(each) is nn.Linear and f"{n}.weight" in names]
        if sparse and sparse.router:
            linears = [name for name in linears if not f"{name}.".startswith(f"{sparse.router}.")]
        splits: dict[str, Split] = {}
        for pattern, style in tp_plan.items():
            if (style := _OLD_STYLES.get(style, style)) in get_args(Split):
                splits |= {n: style for n in linears + vectors if fnmatchcase(n, pattern.partition("*.")[2])}
        windows = tuple(x.window for x in tree_leaves(call[1:]) if hasattr(x, "is_as_requested"))
        results = self._results[index]
        return LayerKind(self._designs[index], members, (*linears,), (*splits.items(),), windows, results, sparse)

    def _members(self, names: Iterable[str], prefix: str, reached: set[str]) -> tuple[Member, ...]:
        """torch's AdamW does not decay a parameter without a gradient. An expert's is only waiting for tokens."""
        members = []
        for name in names:
            param, own = self.cut.originals[name], name.removeprefix(prefix)
            decays = name in reached or param.ndim < 2 or "expert" in own or any(map(str.isdigit, own.split(".")))
            members.append(
                Member(own, tuple(param.shape), "frozen" if not param.requires_grad else "adamw" if decays else "adam")
            )
        return tuple(member for member in members if math.prod(member.shape))

    def _reached(self, result: Tensor) -> set[str]:
        """The parameters that a gradient reaches from there."""
        seen, waiting = set(), [result.grad_fn]
        while waiting:
            if (node := waiting.pop()) is not None and node not in seen:
                seen.add(node)
                waiting += [earlier for earlier, _ in node.next_functions]
        leaves = {id(getattr(node, "variable", None)) for node in seen}
        return {name for name, weight in self.weights.items() if id(weight) in leaves}


class _Uses(TorchFunctionMode):
    """The lookups and the linear layers that a run makes, by the names of their weights."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._names = {id(weight): name for name, weight in weights.items()}
        self.lookups: list[tuple[str, Tensor, bool]] = []
        self.projections: list[tuple[str, str | None, torch.Size]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, keys = func(*args, **kwargs or {}), kwargs or {}
        if (
            func in (functional.embedding, functional.linear)
            and len(args) > 1
            and (name := self._names.get(id(args[1])))
        ):
            if func is functional.embedding:
                self.lookups.append((name, args[0], not (keys.get("max_norm") or keys.get("scale_grad_by_freq"))))
            else:
                self.projections.append((name, self._names.get(id([*args, keys.get("bias")][2])), result.shape))
        return result


def _find_stack(module: nn.Module) -> tuple[str, ...]:
    """The prefixes of the layers: the members of the largest list of modules outside any tower."""
    lists = {name: each for name, each in module.named_modules() if isinstance(each, nn.ModuleList | nn.Sequential)}
    lists = {name: each for name, each in lists.items() if name and not _TOWER.search(name)}
    sizes = {name: sum(param.numel() for param in each.parameters()) for name, each in lists.items()}
    if not any(sizes.values()):
        raise Uncuttable("it keeps no layers in an nn.ModuleList")
    name = max(sizes, key=lambda name: sizes[name])
    return tuple(f"{name}.{key}." for key in lists[name]._modules)


def _design_of(layer: nn.Module) -> str:
    """A digest of its modules' classes and switches. Numbers are left out, for they often count the layers."""
    parts = [
        (
            type(each).__name__,
            key,
            value if isinstance(value, bool | str) else getattr(value, "__name__", value is None),
        )
        for each in layer.modules()
        for key, value in vars(each).items()
        if not key.startswith("_")
    ]
    return xxhash.xxh3_64_hexdigest(repr(parts).encode())


def _aliases(module: nn.Module) -> dict[str, str]:
    first = {id(param): name for name, param in module.named_parameters()}
    return {name: first[id(p)] for name, p in module.named_parameters(remove_duplicate=False) if first[id(p)] != name}


def _layer_of(name: str, prefixes: Iterable[str]) -> str | None:
    return next((prefix for prefix in prefixes if name.startswith(prefix)), None)


def _are_equal(ours: Call, theirs: Call) -> bool:
    """In their tensors and their plain values."""
    sides = [
        [x for x in tree_leaves(call[1:]) if isinstance(x, Tensor | int | float | str | None)]
        for call in (ours, theirs)
    ]
    return len(sides[0]) == len(sides[1]) and all(
        torch.equal(a, b) if isinstance(a, Tensor) and isinstance(b, Tensor) else type(a) is type(b) and a == b
        for a, b in zip(*sides, strict=True)
    )
