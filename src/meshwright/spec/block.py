"""What a block of a model states about itself: its parameters and its cost. The planner needs nothing else."""

from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

from meshwright.cluster.hardware import DeviceType
from meshwright.spec.params import Param

if TYPE_CHECKING:
    from meshwright.parallel.block import Block, Head, Rank
    from meshwright.spec.layout import Layout
    from meshwright.spec.workload import Workload

HEAD_ALIGNMENT = 8
"""Attention pads each head to a multiple of this many channels."""
VOCAB_ALIGNMENT = 8
"""Tensor cores need rows of logits that are a multiple of 16 bytes."""


class LinearCost(NamedTuple):
    """One tensor rank's part of a linear layer."""

    inputs: int
    outputs: int
    split: Literal["column", "row"] | None = None
    padding: int = 0
    """Further outputs that only align the GEMM."""
    weights: tuple[str, ...] = ()
    """The parameters that it multiplies as one."""
    trained: float = 1.0
    """The share of them that has a wgrad."""
    rank: int = 0
    """Of its adapters together."""
    adapter_macs: int = 0

    @property
    def macs(self) -> int:
        return self.inputs * self.outputs

    def training_macs(self, adapter_passes: int = 3) -> int:
        """Forward and backward. A frozen weight has no wgrad."""
        return round((2 + self.trained) * self.macs) + adapter_passes * self.adapter_macs


class AttentionCost(NamedTuple):
    """One tensor rank's heads."""

    heads: int
    kv_heads: int
    head_dim: int
    window: int | None = None
    rides_the_ring: bool = True
    """Else context parallelism all-gathers the keys and values."""

    def keys(self, seq_len: int, causal: bool) -> int:
        """Twice the mean number of keys that a query sees. The published MFU tables count no causal mask."""
        window = min(seq_len, self.window or seq_len)
        return (2 * window - window**2 // max(1, seq_len)) if causal else 2 * window


class ExpertsCost(NamedTuple):
    """A layer's router and routed experts. Each tensor rank routes its own share of the tokens."""

    total: int
    top_k: int
    up: LinearCost
    down: LinearCost
    """Both are one expert's, which no axis splits."""
    router_macs: int = 0
    tp: int = 1

    @property
    def macs(self) -> int:
        """For a token that this rank routes."""
        return self.router_macs + self.top_k * (self.up.macs + self.down.macs)

    def training_macs(self, router_trained: float, adapter_passes: int = 3) -> int:
        own = sum(each.training_macs(adapter_passes) for each in (self.up, self.down))
        return round((2 + router_trained) * self.router_macs) + self.top_k * own


class Pointwise(NamedTuple):
    """The elements that norms, activations and the like read and write for a token."""

    stream: float = 0
    """Of the residual stream, which sequence parallelism splits."""
    channels: float = 0
    kernels: float = 0


class BlockCost(NamedTuple):
    """The work of one tensor rank."""

    linears: tuple[LinearCost, ...] = ()
    attention: tuple[AttentionCost, ...] = ()
    forward: Pointwise = Pointwise()
    backward: Pointwise = Pointwise()
    selective: Pointwise = Pointwise()
    """What selective recomputation does again."""
    other_macs: int = 0
    """Multiply-adds for a token in the forward pass, beside those of `linears` and `attention`."""
    autograd: bool = False
    """Whether autograd makes the backward pass. It then recomputes the whole block, and hides no tensor traffic."""
    experts: ExpertsCost | None = None
    other_trained: float = 1.0
    """The share of `other_macs`, and of a router's, that has a wgrad."""

    @property
    def dense_macs(self) -> int:
        return self.other_macs + sum(linear.macs for linear in self.linears)

    @property
    def matmul_macs(self) -> int:
        return self.dense_macs + (self.experts.macs // self.experts.tp if self.experts else 0)

    def dense_training_macs(self, adapter_passes: int = 3) -> int:
        other = round((2 + self.other_trained) * self.other_macs)
        return other + sum(linear.training_macs(adapter_passes) for linear in self.linears)

    def attention_macs(self, seq_len: int, causal: bool = True) -> int:
        return sum(each.heads * each.head_dim * each.keys(seq_len, causal) for each in self.attention)

    def macs(self, seq_len: int, causal: bool = True) -> int:
        """For a token, forward."""
        return self.matmul_macs + self.attention_macs(seq_len, causal)


class BlockMemory(NamedTuple):
    """The bytes of one micro-batch on one rank."""

    kept: int = 0
    """From the forward pass to the backward pass."""
    backward_work: int = 0
    """On top of that, at the peak of the backward pass."""
    forward_work: int = 0
    """Only the embedding's can make a peak."""
    deferred: int = 0
    """From the backward pass to its deferred wgrads."""


class BlockSpec(Protocol):
    """It is hashable, and equal blocks compare equal, so that each kind is priced once."""

    def params(self, tp: int, tp_index: int) -> list[Param]:
        """Named from the block's prefix on. Matrices that are multiplied as one are neighbours. Experts are whole."""

    def cost(self, seq_len: int, tp: int, tp_index: int) -> BlockCost: ...

    def memory(self, workload: "Workload", layout: "Layout", tp_index: int, device_type: DeviceType) -> BlockMemory: ...

    def tensor_traffic(self, workload: "Workload", layout: "Layout") -> dict[str, int]:
        """The bytes of a micro-batch's collectives over the tensor group, by operation."""

    def build(self, rank: "Rank", index: int) -> "Block | Head":
        """`index` is the block's place in the model."""
