"""A trial of which weights of a wrapped layer are fused, and how: by what the layer does with each one's outputs."""

import re
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from meshwright.models.wrapped.adaptable import is_conv1d
from meshwright.models.wrapped.axes import cut_of
from meshwright.models.wrapped.cut import call_layer
from meshwright.models.wrapped.specimen import on_one_rank, random_inputs, random_weights
from meshwright.parallel.attention import Form
from meshwright.spec.muon import Fusion

if TYPE_CHECKING:
    from meshwright.models.wrapped.spec import Wrapped

_MOST_PARTS = 8
_MIXES_CHANNELS, _READS_NOTHING = re.compile("mm|attention"), re.compile("^new_|_like|_unsafe_view")
_aten = torch.ops.aten


class _Uses(TorchDispatchMode):
    """Sorts the output channels of linear layers into the parts that the layer reads apart.

    Channels are of one part if an operation reads them from one view, or if two parts are joined again, as the rotated
    and the other channels of a head are.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._part_of: dict[str, Tensor] = {}
        self._outputs: dict[int, tuple[str, Tensor]] = {}
        self._origins: dict[int, tuple[Tensor, set[tuple[str, int]]]] = {}
        """By a tensor's storage: the tensor, so that it stays, and a channel of each part that it comes from."""

    def watch(self, name: str, output: Any) -> Any:
        if not isinstance(output, Tensor):
            return output
        own = output.clone(memory_format=torch.contiguous_format)
        self._part_of.setdefault(name, torch.arange(own.shape[-1]))
        self._outputs[_storage(own)] = name, own
        return own

    def parts(self, name: str) -> tuple[Sequence[int], ...]:
        part_of = self._part_of.get(name, torch.zeros(1))
        if not 1 < len(labels := part_of.unique()) <= _MOST_PARTS:
            return ()
        return tuple(tuple((part_of == label).nonzero().flatten().tolist()) for label in labels)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, origins = func(*args, **kwargs or {}), set()
        reads = func is _aten.view_as_complex.default or not (func.is_view or _READS_NOTHING.search(func.__name__))
        for x in _tensors((args, kwargs)) if reads else ():
            if _storage(x) in self._outputs and not x.is_complex():
                name, whole = self._outputs[_storage(x)]
                channels = torch.arange(whole.shape[-1]).expand_as(whole).contiguous()
                channels = channels.as_strided(x.shape, x.stride(), x.storage_offset())
                channels = (func(channels, *args[1:]) if func is _aten.index.Tensor else channels).unique()
                origins.add((name, self._join(name, channels)))
            else:
                origins |= self._origins.get(_storage(x), (x, set()))[1]
        if func in (_aten.cat.default, _aten.stack.default):
            for name in {name for name, _ in origins}:
                channels = torch.tensor([channel for each, channel in origins if each == name])
                if len(self._part_of[name][channels].unique()) == 2:
                    self._join(name, channels)
        if origins and not _MIXES_CHANNELS.search(func.__name__):
            self._origins |= {_storage(y): (y, origins) for y in _tensors(result)}
        return result

    def _join(self, name: str, channels: Tensor) -> int:
        part_of = self._part_of[name]
        part_of[torch.isin(part_of, part_of[channels])] = first = int(part_of[channels].min())
        return first


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor) and x.numel()]


def _storage(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


def _read_apart(q: Tensor, k: Tensor, v: Tensor, form: Form) -> Tensor:
    """It stands in for attention, whose own code may pack keys and values together."""
    for x in (q, k, v):
        x.sum()
    return torch.ones(*q.shape[:-1], v.shape[-1])


@torch.no_grad()
def find_fusions(model: "Wrapped", index: int) -> dict[str, Fusion]:
    """Of the weights of that layer's linear maps, router and experts, where a gradient reaches them."""
    cut, kind, prefix = cut_of(model), model.anatomy.layers[index], model.prefix(index + 1)
    layer, uses, found = cut.layers[index], _Uses(), {}
    for name, module in layer.named_modules():
        if isinstance(module, nn.Linear) or is_conv1d(module):
            found[f"{name}.weight"] = Fusion(is_transposed=is_conv1d(module))
            module.register_forward_hook(partial(lambda name, _, __, y: uses.watch(name, y), f"{name}.weight"))
        elif isinstance(module, nn.MultiheadAttention):
            width = module.embed_dim
            found[f"{name}.in_proj_weight"] = Fusion(tuple(range(n * width, (n + 1) * width) for n in range(3)))
            found |= {f"{name}.{each}_proj_weight": Fusion() for each in "qkv"}
    if sparse := kind.sparse:
        experts: Any = layer.get_submodule(sparse.module)
        experts.forward = lambda x, choice, shares: x * shares.sum(1, keepdim=True)
        (up,), (down,) = sparse.cost.up.weights, sparse.cost.down.weights
        found |= {f"{sparse.router}.weight": Fusion()} | dict.fromkeys((up, down), Fusion((), sparse.is_transposed))
        if experts.has_gate:
            with uses:
                experts._apply_gate(uses.watch(up, torch.ones(2, sparse.cost.up.outputs)))
    # Some modules rescale their weights for inference. In the layer, dropout would hide how an output is read.
    cut.module.train()
    layer.eval()
    with on_one_rank():
        x, calls = cut.prologue(random_inputs(model.vocab))
    x = torch.randn(x.shape, generator=torch.Generator().manual_seed(0))
    weights = random_weights(cut, [prefix + member.name for member in kind.members])
    with cut.bound(weights), on_one_rank(stand_in=_read_apart), uses:
        call_layer(layer, x, calls[index])
    names = (member.name for member in kind.members if member.name in found and member.rule != "adam")
    return {name: found[name]._replace(parts=found[name].parts or uses.parts(name)) for name in names}
