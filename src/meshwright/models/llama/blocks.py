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
    (norm, table), weight = spec.params(rank.mesh.tp.size, rank.mesh.tp.index), rank.parameters.weight
    vocabulary = VocabularyParallel(rank.tensor, weight(table.name), table.box.rows, scale=spec.model.logits_multiplier)
    return OutputHead(StreamNorm(weight(norm.name), spec.model.norm_eps, rank.tensor), vocabulary)


def build_layer(spec: LayerSpec, rank: Rank, index: int) -> Layer:
    model, mesh, tensor, positions = spec.model, rank.mesh, rank.tensor, rank.shared(Positions)
    prefix, selective = model.prefix(index), mesh.layout.recompute == "selective"

    def weight(*names: str) -> Weight:
        return rank.parameters.weight(*(prefix + name for name in names))

    def linear(*matrices: Matrix) -> Linear:
        bias = weight(*(f"{matrix.name}.bias" for matrix in matrices)) if matrices[0].has_bias else None
        return Linear(weight(*(f"{matrix.name}.weight" for matrix in matrices)), bias)

    def branch(of: BranchSpec, mixer: Mixer) -> Branch:
        parts = StreamNorm(weight(of.norm), model.norm_eps, tensor), linear(*of.columns), mixer, linear(of.row)
        return Branch(prefix + of.name, *parts, tensor, positions, selective, model.residual_multiplier)

    attention, mlp = spec.branches(mesh.tp.size, mesh.tp.index)
    heads = len(head_share(model, mesh.tp.size, mesh.tp.index).kv_heads), spec.window
    norms = tuple(map(weight, attention.mixer_norms)), model.norm_eps
    return Layer(
        branch(attention, Attention(tensor.gemm, mesh.cp, positions, *heads, *norms, selective)),
        branch(mlp, Gate(tensor.gemm)),
        keeps_only_input=mesh.layout.recompute == "full",
        feeds_a_layer=index < model.layers and all(index != stage[-1] for stage in rank.stages),
    )
