"""What the pipeline asks of a block on a rank, and what a block is built from."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from meshwright.comm.mesh import Mesh
from meshwright.parallel.lora import adapted_weight
from meshwright.parallel.masks import AttentionMasks, Documents
from meshwright.parallel.tensor import TensorParallel
from meshwright.parallel.vocabulary import ZLoss
from meshwright.parallel.weight import Weight
from meshwright.parallel.zero import ShardedParameters
from meshwright.spec.experts import Balance
from meshwright.spec.model import ModelSpec
from meshwright.spec.tuning import Adapter

T = TypeVar("T")
DeferredWgrads = list[Callable[[], None]]


@dataclass(frozen=True)
class MicroBatch:
    """This rank's positions of some sequences, flattened to [sequences * positions]."""

    tokens: Tensor
    labels: Tensor
    seq_len: int
    """Before context parallelism splits it."""
    rows: range
    """Where its sequences stand in the global batch."""
    step: int | None
    """None outside training, where there is no dropout."""
    documents: Documents | None
    """None without the document mask."""


class Block(Protocol):
    def forward(self, x: Any, batch: MicroBatch) -> tuple[Any, Any]:
        """The output, and whatever `backward` will need. The first block's `x` is the tokens.

        What enters the head or leaves a stage is one tensor. Within a stage, neighbours may agree on anything.
        """

    def backward(self, dy: Tensor, saved: Any, batch: MicroBatch, deferred: DeferredWgrads | None) -> Tensor:
        """Add to the parameters' gradients, and return the gradient of the input.

        Given a list, a layer leaves the gradients of its matrices to functions that it appends.
        """


class Head(Protocol):
    """The last block. It goes forward and backward at once, so that no logits wait in between."""

    def loss(self, x: Tensor, batch: MicroBatch) -> Tensor:
        """The summed loss, forward only."""

    def loss_and_gradient(self, x: Tensor, batch: MicroBatch, scale: float) -> tuple[Tensor, Tensor]:
        """The summed loss, and the gradient of `scale` times it."""


@dataclass
class Rank:
    """One rank's part of a model: its blocks, and all that they are built from."""

    model: ModelSpec
    mesh: Mesh
    parameters: ShardedParameters
    tensor: TensorParallel
    masks: AttentionMasks
    stages: Sequence[range]
    seq_len: int
    dtype: torch.dtype
    dropout: float
    seed: int
    balance: Balance
    z_loss: ZLoss | None = None
    read_buffers: Callable[[], Mapping[str, Tensor]] = dict
    """Those of the pretrained weights."""
    _built: dict[Hashable, Any] = field(default_factory=dict)

    def block(self, index: int) -> Any:
        """A `Block`, or at the last index a `Head`."""
        if index not in self._built:
            self._built[index] = self.model.blocks[index].build(self, index)
        return self._built[index]

    def weight(self, *names: str) -> Weight:
        """Those parameters as one, with any adapters that they have."""
        adapters = [*dict.fromkeys(self._adapters[name] for name in names if name in self._adapters)]
        if not adapters:
            return self.parameters.weight(*names)
        return adapted_weight(self.parameters, names, adapters, self.model.tuning)

    @cached_property
    def _adapters(self) -> dict[str, Adapter]:
        return {name: adapter for adapter in self.model.adapters for name in adapter.weights}

    def shared(self, make: Callable[["Rank"], T]) -> T:
        """Something that all of the rank's blocks use, made once."""
        if make not in self._built:
            self._built[make] = make(self)
        return self._built[make]  # type: ignore[no-any-return]

    def empty_boundary(self, batch: MicroBatch) -> Tensor:
        """Room for what passes between two stages."""
        rows, dtype = (
            self.tensor.stream_rows(len(batch.tokens)),
            torch.float32 if self.model.fp32_stream else self.dtype,
        )
        return torch.empty(rows, self.model.hidden, dtype=dtype, device=self.mesh.device)
