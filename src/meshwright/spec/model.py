"""The architecture of a decoder."""

from dataclasses import dataclass

HEAD_ALIGNMENT = 8
"""Attention pads each head to a multiple of this many channels."""


@dataclass(frozen=True)
class Rope:
    """Rotary position frequencies. With `factor` alone all are slowed down; with the rest, as in Llama 3.1."""

    theta: float = 10_000.0
    factor: float = 1.0
    low_freq_factor: float | None = None
    high_freq_factor: float | None = None
    original_positions: int | None = None


@dataclass(frozen=True)
class ModelSpec:
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int
    vocab: int
    tied: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    norm_eps: float = 1e-6
    rope: Rope = Rope()
    max_positions: int = 2048
    sliding_window: int | None = None
    padding_id: int | None = None
    init_std: float = 0.02

    @property
    def qkv_width(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_dim

    @property
    def layer_matmul_parameters(self) -> int:
        return self.hidden * (self.qkv_width + self.heads * self.head_dim + 3 * self.mlp_width)

    @property
    def output_parameters(self) -> int:
        return self.vocab * self.hidden
