"""One rank's blocks of the decoder, wired to their parameters."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import Tensor

from meshwright.comm.mesh import Mesh
from meshwright.config.settings import Precision
from meshwright.models.llama.layer import Branch, Layer, Linear, StreamNorm
from meshwright.models.llama.mixers import Attention, Gate, Mixer
from meshwright.models.llama.positions import Positions
from meshwright.models.llama.spec import EMBEDDING, FINAL_NORM, OUTPUT, layer_prefix
from meshwright.ops.device import DTYPES
from meshwright.ops.fp8 import Fp8Gemm
from meshwright.ops.gemm import PLAIN
from meshwright.parallel.block import Block, MicroBatch
from meshwright.parallel.tensor import TensorParallel
from meshwright.parallel.vocabulary import VocabularyParallel
from meshwright.parallel.zero import ShardedParameters
from meshwright.spec.model import ModelSpec
from meshwright.spec.partition import head_share, width_share


@dataclass(frozen=True)
class Embedding:
    vocabulary: VocabularyParallel
    padding_id: int | None
    """transformers gives this token's row no gradient from the lookup."""

    def forward(self, x: Tensor, batch: MicroBatch) -> tuple[Tensor, None]:
        return self.vocabulary.embed(x), None

    def backward(self, dy: Tensor, saved: None, batch: MicroBatch) -> Tensor:
        self.vocabulary.embed_backward(dy, batch.tokens, self.padding_id)
        return dy.new_empty(0)


class Decoder:
    def __init__(
        self,
        model: ModelSpec,
        mesh: Mesh,
        parameters: ShardedParameters,
        stages: Sequence[range],
        precision: Precision,
        dropout: float,
        seed: int,
    ) -> None:
        self._model, self._mesh, self._parameters, self._dtype = model, mesh, parameters, DTYPES[precision]
        gemm = Fp8Gemm() if precision == "fp8" else PLAIN
        self._tensor = TensorParallel(mesh.tp, mesh.layout.sequence_parallel, mesh.layout.tp_chunks, gemm)
        self._positions = Positions(model, mesh, self._tensor, dropout, seed)
        self._stage_ends = {stage[-1] for stage in stages}
        self._blocks: dict[int, Block] = {}

    def block(self, index: int) -> Block:
        if index not in self._blocks:
            self._blocks[index] = (
                self._layer(index - 1) if index else Embedding(self._vocabulary(EMBEDDING), self._model.padding_id)
            )
        return self._blocks[index]

    def loss(self, x: Tensor, batch: MicroBatch) -> Tensor:
        return self._output().loss(self._norm(FINAL_NORM).forward(x).value, batch.labels)

    def loss_and_gradient(self, x: Tensor, batch: MicroBatch, scale: float) -> tuple[Tensor, Tensor]:
        norm, output = self._norm(FINAL_NORM), self._output()
        normed, norm_scale = norm.forward(x)
        loss_sum, grad = output.loss_and_gradient(normed, batch.labels, scale)
        del normed
        return loss_sum, norm.backward(grad, x, norm_scale)[0]

    def postponing_weight_grads(self) -> AbstractContextManager[Callable[[], None]]:
        return self._tensor.postponing_weight_grads()

    def empty_boundary(self, batch: MicroBatch) -> Tensor:
        rows = self._tensor.stream_rows(len(batch.tokens))
        return torch.empty(rows, self._model.hidden, dtype=self._dtype, device=self._mesh.device)

    def _output(self) -> VocabularyParallel:
        return self._vocabulary(EMBEDDING if self._model.tied else OUTPUT)

    def _vocabulary(self, name: str) -> VocabularyParallel:
        ids = width_share(self._model.vocab, self._mesh.tp.size, self._mesh.tp.index)
        return VocabularyParallel(self._tensor, self._parameters.weight(name), ids)

    def _norm(self, name: str) -> StreamNorm:
        return StreamNorm(self._parameters.weight(name), self._model.norm_eps, self._tensor)

    def _layer(self, index: int) -> Layer:
        model, mesh, prefix, weight = self._model, self._mesh, layer_prefix(index), self._parameters.weight
        lean = mesh.layout.recompute == "selective"

        def linear(has_bias: bool, *names: str) -> Linear:
            bias = weight(*(f"{prefix}{name}.bias" for name in names)) if has_bias else None
            return Linear(weight(*(f"{prefix}{name}.weight" for name in names)), bias)

        def branch(name: str, norm: str, up: Linear, mixer: Mixer, down: Linear) -> Branch:
            stream_norm = self._norm(f"{prefix}{norm}.weight")
            return Branch(prefix + name, stream_norm, up, mixer, down, self._tensor, self._positions, lean)

        kv_heads = len(head_share(model, mesh.tp.size, mesh.tp.index).kv_heads)
        head_norms = tuple(weight(f"{prefix}self_attn.{side}_norm.weight") for side in "qk" if model.qk_norm)
        return Layer(
            branch(
                "self_attn",
                "input_layernorm",
                linear(model.qkv_bias, "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
                Attention(self._tensor.gemm, mesh.cp, self._positions, kv_heads, head_norms, model.norm_eps, lean),
                linear(model.out_bias, "self_attn.o_proj"),
            ),
            branch(
                "mlp",
                "post_attention_layernorm",
                linear(model.mlp_bias, "mlp.gate_proj", "mlp.up_proj"),
                Gate(self._tensor.gemm),
                linear(model.mlp_bias, "mlp.down_proj"),
            ),
            keeps_only_input=mesh.layout.recompute == "full",
            feeds_a_layer=index + 1 < model.layers and index + 1 not in self._stage_ends,
        )
