"""Building a module without ever holding a large one: as a skeleton, and piece by piece for its random start.

The module's own constructor runs, and each large parameter is dropped as it is registered, unless it is wanted.
"""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import xxhash
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from meshwright.config.imports import describe_error, import_named
from meshwright.errors import InputError
from meshwright.models.wrapped.anatomy import Origin
from meshwright.models.wrapped.router import keep_biases_as_buffers
from meshwright.spec.params import Box, whole_box

SKELETON_ELEMENTS = 2**24
"""A skeleton keeps its first parameters up to this many elements, so a small model is built as it would be anywhere."""
PIECE_ELEMENTS = 2**28
SMALL_ELEMENTS = 2**15
"""A smaller parameter is always kept, and so is every vector."""


class Skeleton(NamedTuple):
    module: nn.Module
    pieces: dict[str, int]
    """For each large parameter, which piece of the model it belongs to."""
    prototypes: frozenset[int]
    """The large parameters that were copied, by their place in the order of building."""


class _Built(NamedTuple):
    param: nn.Parameter
    """Held, so that no other takes its id."""
    place: int
    piece: int


def build_skeleton(
    origin: Origin, dtype: torch.dtype = torch.float32, seed: int = 0, piece: int = 0, keep: Collection[int] = ()
) -> Skeleton:
    """With the values of one piece of the model and of `keep`. The other large parameters are on the meta device."""
    seen: dict[int, _Built] = {}
    deepcopy: Callable[..., nn.Parameter] = nn.Parameter.__deepcopy__
    prototypes, elements = set(), 0

    def register(param: nn.Parameter) -> None:
        nonlocal elements
        if id(param) in seen or param.ndim < 2 or param.numel() < SMALL_ELEMENTS:
            return
        elements += param.numel()
        own = 0 if elements <= SKELETON_ELEMENTS else 1 + elements // PIECE_ELEMENTS
        if own != piece and len(seen) not in keep:
            # In place, for the constructor may go on to share it with another module.
            torch.utils.swap_tensors(param, nn.Parameter(param.detach().to("meta"), param.requires_grad))
        seen[id(param)] = _Built(param, len(seen), own)

    def register_copy(param: nn.Parameter, memo: dict[int, Any]) -> nn.Parameter:
        if id(param) in seen:
            prototypes.add(seen[id(param)].place)
        register(copy := deepcopy(param, memo))
        return copy

    with (
        torch.random.fork_rng(devices=[]),
        register_module_parameter_registration_hook(lambda module, name, param: register(param)),
        patch.object(nn.Parameter, "__deepcopy__", register_copy),
    ):
        torch.default_generator.manual_seed(xxhash.xxh32_intdigest(f"{seed}/{piece}".encode()) if piece else seed)
        module = _construct(origin, dtype)
    pieces = {name: seen[id(param)].piece for name, param in module.named_parameters() if id(param) in seen}
    return Skeleton(module, pieces, frozenset(prototypes))


def _construct(origin: Origin, dtype: torch.dtype) -> nn.Module:
    construct: Callable[[], object]
    if origin.factory:
        construct = import_named("model.factory", origin.factory, origin.folder)
    else:
        from meshwright.models.wrapped.from_transformers import constructor

        construct = constructor(origin, dtype)
    try:
        module = construct()
    except Exception as error:  # It is not our code.
        cause = describe_error(error)
        if "meta tensor" in cause or "incompatible tensor type" in cause:
            cause += ". A large parameter has no values here: initialize it in place, and do not read or move it"
        raise InputError(f"{origin.name} cannot be built: {cause}.") from error
    if not isinstance(module, nn.Module):
        raise InputError(f"model.factory={origin.factory} returned a {type(module).__name__}, not an nn.Module.")
    if not origin.factory:
        keep_biases_as_buffers(module)
    return module


class ConstructedWeights:
    """What the constructor gives each parameter and buffer. The pieces are fixed, so no layout changes a value."""

    def __init__(self, origin: Origin, seed: int) -> None:
        self._origin, self._seed = origin, seed
        module, self._pieces, self._prototypes = build_skeleton(origin, seed=seed)
        self._always = module.state_dict()
        self._piece, self._current = 0, self._always

    def __call__(self, name: str, box: Box) -> Tensor:
        whole = self.whole(name)
        return whole.reshape(whole_box(whole.shape).shape)[box.within(whole_box(whole.shape))]

    def whole(self, name: str) -> Tensor:
        piece = self._pieces.get(name, 0)
        if piece not in (0, self._piece):
            self._current = {}
            module = build_skeleton(self._origin, seed=self._seed, piece=piece, keep=self._prototypes).module
            self._piece, self._current = piece, module.state_dict()
        value: Tensor = (self._current if piece else self._always)[name]
        if value.is_meta:
            raise InputError(
                f"{self._origin.name} makes {name} from another large parameter, which is not there while a large "
                "model is built in pieces. Give it a start of its own."
            )
        return value
