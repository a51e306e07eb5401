"""Building a module without ever holding a large one: as a skeleton, and piece by piece for its random start.

The module's own constructor runs, and each large parameter is dropped as it is registered, unless it is wanted.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import xxhash
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from meshwright.config.imports import describe_error, import_named
from meshwright.errors import InputError
from meshwright.models.wrapped.anatomy import Origin
from meshwright.spec.params import Box, whole_box

SKELETON_ELEMENTS = 2**24
"""A skeleton keeps its first parameters up to this many elements, so a small model is built as it would be anywhere."""
PIECE_ELEMENTS = 2**28
SMALL_ELEMENTS = 2**15
"""A smaller parameter is always kept, and so is every vector."""


class Skeleton(NamedTuple):
    module: nn.Module
    pieces: dict[str, int]
    """For each parameter that was dropped, which piece of the model it belongs to."""


def build_skeleton(origin: Origin, dtype: torch.dtype = torch.float32, seed: int = 0, piece: int = 0) -> Skeleton:
    """With the values of one piece of the model. The other large parameters are on the meta device."""
    seen: dict[int, tuple[nn.Parameter, int]] = {}
    elements = 0

    def register(module: nn.Module, name: str, param: nn.Parameter) -> None:
        nonlocal elements
        if id(param) in seen or param.ndim < 2 or param.numel() < SMALL_ELEMENTS:
            return
        elements += param.numel()
        own = 0 if elements <= SKELETON_ELEMENTS else 1 + elements // PIECE_ELEMENTS
        if own != piece:
            # In place, for the constructor may go on to share it with another module.
            torch.utils.swap_tensors(param, nn.Parameter(param.detach().to("meta"), param.requires_grad))
        seen[id(param)] = param, own

    with torch.random.fork_rng(devices=[]), register_module_parameter_registration_hook(register):
        torch.default_generator.manual_seed(xxhash.xxh32_intdigest(f"{seed}/{piece}".encode()) if piece else seed)
        module = _construct(origin, dtype)
    return Skeleton(module, {name: seen[id(p)][1] for name, p in module.named_parameters() if id(p) in seen})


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
        raise InputError(f"{origin.name} cannot be built: {describe_error(error)}.") from error
    if not isinstance(module, nn.Module):
        raise InputError(f"model.factory={origin.factory} returned a {type(module).__name__}, not an nn.Module.")
    return module


class ConstructedWeights:
    """What the constructor gives each parameter and buffer. The pieces are fixed, so no layout changes a value."""

    def __init__(self, origin: Origin, seed: int) -> None:
        self._origin, self._seed = origin, seed
        module, self._pieces = build_skeleton(origin, seed=seed)
        self._always = module.state_dict()
        self._piece, self._current = 0, self._always

    def __call__(self, name: str, box: Box) -> Tensor:
        whole = self.whole(name)
        return whole.reshape(whole_box(whole.shape).shape)[box.within(whole_box(whole.shape))]

    def whole(self, name: str) -> Tensor:
        piece = self._pieces.get(name, 0)
        if piece not in (0, self._piece):
            self._current = {}
            self._piece, self._current = (
                piece,
                build_skeleton(self._origin, seed=self._seed, piece=piece).module.state_dict(),
            )
        value: Tensor = (self._current if piece else self._always)[name]
        if value.is_meta:
            raise InputError(
                f"{self._origin.name} makes {name} from another large parameter, which is not there while a large "
                "model is built in pieces. Give each layer its own constructor call, and not a copy."
            )
        return value
