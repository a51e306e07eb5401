"""Tensor parallelism: matrices split by columns going up and by rows coming down, each with its backward.

Between the two, every rank has all tokens and some channels. Outside them lies the residual stream, which is either
whole on every rank or, with sequence parallelism, split by tokens.
"""

import torch
from torch import Tensor

from meshwright.comm.group import Group, Pending
from meshwright.parallel.weight import Weight


class TensorParallel:
    def __init__(self, group: Group, sequence_parallel: bool) -> None:
        self.group = group
        self._stream_parts = group.size if sequence_parallel else 1

    @property
    def stream_grad_share(self) -> float:
        """The gradients of norms and biases are summed over the group. Where all saw all tokens, each gives a share."""
        return self._stream_parts / self.group.size

    def stream_rows(self, tokens: int) -> int:
        return -(-tokens // self._stream_parts)

    def own_rows(self, per_token: Tensor) -> Tensor:
        """This rank's rows of the residual stream, from a tensor that has all of them."""
        if self._stream_parts == 1:
            return per_token
        return self._pad(per_token).chunk(self._stream_parts)[self.group.index]

    def gather(self, stream: Tensor, purpose: str) -> Pending:
        """From the stream to all tokens, followed by any padding."""
        return Pending(stream) if self._stream_parts == 1 else self.group.all_gather(stream, purpose)

    def reduce(self, partial: Tensor, purpose: str) -> Pending:
        """From each rank's term of a sum, for all tokens, to the stream. It is the backward of `gather`, and back."""
        if self._stream_parts == 1:
            return self.group.all_reduce(partial, purpose)
        return self.group.reduce_scatter(self._pad(partial), purpose)

    def column(self, stream: Tensor, weight: Weight, tokens: int) -> Tensor:
        return self.gather(stream, "layers").wait()[:tokens] @ weight.value.t()

    def column_backward(self, dy: Tensor, stream: Tensor, weight: Weight) -> Tensor:
        # Gathering again, behind one product, is what lets the forward pass save only its own tokens.
        x = self.gather(stream, "layers")
        dstream = self.reduce(dy @ weight.value, "layers")
        weight.add_linear_grad(dy, x.wait()[: len(dy)])
        return dstream.wait()

    def row(self, x: Tensor, weight: Weight) -> Tensor:
        return self.reduce(x @ weight.value.t(), "layers").wait()

    def row_backward(self, dstream: Tensor, x: Tensor, weight: Weight) -> Tensor:
        dy = self.gather(dstream, "layers").wait()[: len(x)]
        weight.add_linear_grad(dy, x)
        return dy @ weight.value

    def _pad(self, per_token: Tensor) -> Tensor:
        """Padding rows never reach a matrix product, and their gradients are zero."""
        missing = -len(per_token) % self._stream_parts
        return torch.cat([per_token, per_token.new_zeros(missing, *per_token.shape[1:])]) if missing else per_token
