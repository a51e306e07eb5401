"""What the pipeline asks of a model: a chain of blocks, each with a forward and a backward function."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from meshwright.parallel.documents import Documents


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

        What enters the loss or leaves a stage is one tensor. Within a stage, neighbours may agree on anything.
        """

    def backward(self, dy: Tensor, saved: Any, batch: MicroBatch) -> Tensor:
        """Add to the parameters' gradients, and return the gradient of the input."""


class Chain(Protocol):
    """The blocks of one rank, by their number in the whole model."""

    def block(self, index: int) -> Block: ...

    def loss(self, x: Tensor, batch: MicroBatch) -> Tensor:
        """The last block, forward only: the summed loss."""

    def loss_and_gradient(self, x: Tensor, batch: MicroBatch, scale: float) -> tuple[Tensor, Tensor]:
        """The last block, forward and backward at once: the summed loss, and the gradient of `scale` times it."""

    def postponing_weight_grads(self) -> AbstractContextManager[Callable[[], None]]:
        """Around the backward pass of a block between the first and the last. It yields what finishes the work."""

    def empty_boundary(self, batch: MicroBatch) -> Tensor:
        """Room for what passes between two blocks."""
