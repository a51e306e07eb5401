"""The machines: one kind of device, and the tiers of links between devices."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

DeviceType = Literal["cpu", "cuda"]
LARGEST_NODE = 16
"""A first tier beyond this many devices joins several nodes, as in an NVLink rack."""


@dataclass(frozen=True)
class Device:
    """What one rank has. Rates are a second's, and all but the peak are sustained ones, as a benchmark finds them."""

    name: str
    type: DeviceType
    memory_bytes: int
    peak_flops: float
    """Dense bf16, from the datasheet where there is one. MFU is against it, and nothing else uses it."""
    matmul_flops: float
    """A large bf16 product."""
    fp32_flops: float
    """A large fp32 product."""
    attention_flops: float
    """Fused causal bf16 attention, forward and backward, counting the half that the mask leaves."""
    memory_bandwidth: float
    kernel_overhead_s: float
    """What an operation costs however small it is."""


@dataclass(frozen=True)
class Tier:
    """The links that join the domains of the tier below into larger domains."""

    name: str
    size: int | None
    """The devices in one domain: a multiple of the size below. The outermost tier has None, and joins all."""
    bandwidth: float
    """Bytes a second that each device can send over these links while all do, as collectives achieve it."""
    latency_s: float
    """Of one hop."""


@dataclass(frozen=True)
class Cluster:
    name: str
    device: Device
    tiers: tuple[Tier, ...]
    """Nearest first."""
    devices: int | None = None
    """How many there are, where that is known."""
    islands: tuple[tuple[int, ...], ...] = ()
    """The GPUs of a node that NVLink joins, by their index in the node, where that is not all of them."""
    switches: Mapping[str, tuple[str, ...]] = field(default_factory=dict, compare=False)
    """By host name: the switches above it, farthest first."""
