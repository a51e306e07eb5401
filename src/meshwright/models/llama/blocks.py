"""The hand-tuned blocks on a rank, wired to their parameters."""

from dataclasses import dataclass

from torch import Tensor

from meshwright.models.llama.layer import Branch, Layer, Linear, StreamNorm
from meshwright.models.llama.mixers import Attention, Gate, Mixer
from meshwright.models.llama.positions import Positions
from meshwright.models.llama.spec import BranchSpec, EmbeddingSpec, HeadSpec, LayerSpec, Llama, Matrix, head_share
from meshwright.parallel.block import DeferredWgrads, MicroBatch, Rank
from meshwright.parallel.vocabulary import VocabularyParallel
from meshwright.parallel.weight import Weight


@dataclass(frozen=True)
class Embedding:
    vocabulary: VocabularyParallel
    padding_id: int | None
    """transformers gives this token's row no gradient from the lookup."""
    multiplier: float

    def forward(self, x: Tensor, batch: MicroBatch) -> tuple[Tensor, None]:
        return self._scaled(self.vocabulary.embed(x)), None

    def backward(self, dy: Tensor, saved: None, batch: MicroBatch, deferred: DeferredWgrads | None) -> Tensor:
        self.vocabulary.embed_backward(self._scaled(dy), batch.tokens, self.padding_id)
        return dy.new_empty(0)

    def _scaled(self, x: Tensor) -> Tensor:
        return x if self.multiplier == 1 else x * self.multiplier


@dataclass(frozen=True)
class OutputHead:
    norm: StreamNorm
    vocabulary: VocabularyParallel

    def loss(self, x: Tensor, batch: MicroBatch) -> Tensor:
        return self.vocabulary.loss(self.norm.forward(x).value, batch.labels)

    def loss_and_gradient(self, x: Tensor, batch: MicroBatch, scale: float) -> tuple[Tensor, Tensor]:
        normed, norm_scale = self.norm.forward(x)
        loss_sum, grad = self.vocabulary.loss_and_gradient(normed, batch.labels, scale)
        del normed
        return loss_sum, self.norm.backward(grad, x, norm_scale)[0]


def build_embedding(model: Llama, rank: Rank) -> Embedding:
    (table,) = EmbeddingSpec(model).params(rank.mesh.tp.size, rank.mesh.tp.index)
    vocabulary = VocabularyParallel(rank.tensor, rank.parameters.weight(table.name), table.box.rows)
    return Embedding(vocabulary, model.padding_id, model.embedding_multiplier)


def build_head(spec: HeadSpec, rank: Rank) -> OutputHead:
    (norm, table), weight = spec.params(rank.mesh.tp.size, rank.mesh.tp.index), rank.weight
    vocabulary = VocabularyParallel(
        rank.tensor, weight(table.name), table.box.rows, scale=spec.model.logits_multiplier, z_loss=rank.z_loss
    )
    return OutputHead(StreamNorm(weight(norm.name), spec.model.norm_eps, rank.tensor), vocabulary)


class LayerParts:
    """What builds the branches of the layer at that index."""

    def __init__(self, spec: LayerSpec, rank: Rank, index: int) -> None:
        self._spec, self._rank, self._model = spec, rank, spec.model
        self.prefix, self.positions = spec.model.prefix(index), rank.shared(Positions)
        self.selective = rank.mesh.layout.recompute == "selective"
        self.keeps_only_input = rank.mesh.layout.recompute == "full"
        self.feeds_a_layer = index < spec.model.layers and all(index != stage[-1] for stage in rank.stages)

    def weight(self, *names: str) -> Weight:
        return self._rank.weight(*(self.prefix + name for name in names))

    def norm(self, name: str) -> StreamNorm:
        return StreamNorm(self.weight(name), self._model.norm_eps, self._rank.tensor)

    def linear(self, *matrices: Matrix) -> Linear:
        bias = self.weight(*(f"{matrix.name}.bias" for matrix in matrices)) if matrices[0].has_bias else None
        return Linear(self.weight(*(matrix.weight for matrix in matrices)), bias)

    def branch(self, of: BranchSpec, mixer: Mixer) -> Branch:
        parts = self.norm(of.norm), self.linear(*of.columns), mixer, self.linear(of.row), self._rank.tensor
        return Branch(self.prefix + of.name, *parts, self.positions, self.selective, self._model.residual_multiplier)

    def attention(self) -> Branch:
        model, mesh, gemm = self._model, self._rank.mesh, self._rank.tensor.gemm
        of = self._spec.attention(mesh.tp.size, mesh.tp.index)
        heads = len(head_share(model, mesh.tp.size, mesh.tp.index).kv_heads), self._spec.window
        norms = tuple(map(self.weight, of.mixer_norms)), model.norm_eps
        return self.branch(of, Attention(gemm, mesh.cp, self.positions, *heads, *norms, self.selective))


def build_layer(spec: LayerSpec, rank: Rank, index: int) -> Layer:
    parts, (_, mlp) = LayerParts(spec, rank, index), spec.branches(rank.mesh.tp.size, rank.mesh.tp.index)
    return Layer(
        parts.attention(), parts.branch(mlp, Gate(rank.tensor.gemm)), parts.keeps_only_input, parts.feeds_a_layer
    )
