"""Where a module comes from and where it is cut, as plain records that can be sent to the ranks."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from meshwright.spec.block import AttentionCost, ExpertsCost
from meshwright.spec.params import Rule

Split = Literal["colwise", "colwise_gather_output", "rowwise", "rowwise_split_input"]


@dataclass(frozen=True)
class Origin:
    name: str = field(compare=False)
    """For messages."""
    config: str = "{}"
    """The text of a config.json for transformers."""
    attention: str = "eager"
    """Which of transformers' attention functions it gets."""
    factory: str | None = None
    folder: str = field(default="", compare=False, repr=False)
    """Where the factory's module may lie."""


class Member(NamedTuple):
    """A parameter of a block."""

    name: str
    shape: tuple[int, ...]
    rule: Rule


class SparseKind(NamedTuple):
    """A layer's experts module of transformers, whose work the engine takes over, and its router."""

    module: str
    params: tuple[str, ...]
    """Those with a row for each expert."""
    cost: ExpertsCost
    router: str | None
    choosing_call: int | None
    """Which of the router's calls of `topk` chooses the experts."""
    has_scores: bool
    """Whether the router gives a score for every expert, as the balance loss needs."""
    bias: str | None
    """The buffer that the router adds to its scores for the choice."""
    is_transposed: bool = False
    """Whether each expert's matrices are kept as [inputs, outputs]."""


class LayerKind(NamedTuple):
    """Layers that are equal in all of this are priced and checked once. Names count from the layer."""

    design: str
    """A digest of its classes and switches."""
    members: tuple[Member, ...]
    linears: tuple[str, ...]
    """Its plain `nn.Linear` modules, whose GEMMs the engine runs."""
    splits: tuple[tuple[str, Split], ...]
    """The linear layers and the vectors that the model's plan splits over the tensor group."""
    windows: tuple[int | None, ...]
    results: int
    """The length of the tuple that it returns, or 0 for a bare tensor."""
    sparse: SparseKind | None = None


class Vocabulary(NamedTuple):
    """The two tables of a model that uses them for one plain lookup and one plain output layer."""

    embedding: str
    output: str
    bias: str | None
    scale: float
    cap: float | None


class Anatomy(NamedTuple):
    prefixes: tuple[str, ...]
    """Of each layer's parameters."""
    layers: tuple[LayerKind, ...]
    embedding: tuple[Member, ...]
    """All that is used before the first layer."""
    head: tuple[Member, ...]
    vocabulary: Vocabulary | None
    """Without it, every tensor rank runs both ends whole, and makes a micro-batch's logits at once."""
    aliases: tuple[tuple[str, str], ...]
    buffers: tuple[str, ...]
    """Those that belong to its state_dict."""
    fp32_stream: bool

    @property
    def vocabulary_params(self) -> list[str]:
        return [name for name in self.vocabulary[:3] if name] if self.vocabulary else []


class Trace(NamedTuple):
    """One unsplit layer's forward pass, for a token. Of each pair, tensor parallelism splits the second figure."""

    linears: tuple[tuple[str, int, int], ...]
    """Those that every token passes: name, inputs and outputs."""
    attention: tuple[tuple[AttentionCost, bool], ...]
    """Each with whether its heads are split."""
    other_macs: tuple[float, float]
    moved: tuple[float, float]
    """The elements that all else reads and writes."""
    kernels: int
    saved_bytes: tuple[float, float]
    largest_bytes: tuple[float, float]
    """Of any one saved tensor."""
    is_static: bool
    """Whether its operations and their shapes are the same for all tokens."""
