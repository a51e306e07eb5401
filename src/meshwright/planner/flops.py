"""FLOPs: as the published MFU tables count them, and as a step really executes them."""

from meshwright.models.llama.spec import VOCAB_ALIGNMENT
from meshwright.spec.layout import Layout
from meshwright.spec.model import HEAD_ALIGNMENT, ModelSpec
from meshwright.spec.workload import Workload, widths


def flops_per_token(model: ModelSpec, seq_len: int, causal: bool = False, gated_mlp: bool = True) -> int:
    """Forward and backward. The tables count all of attention; `causal` counts the half that the mask leaves."""
    layer = model.layer_matmul_parameters - (0 if gated_mlp else model.hidden * model.mlp_width)
    matmul_parameters = model.layers * layer + model.output_parameters
    return 6 * matmul_parameters + (6 if causal else 12) * model.layers * model.heads * model.head_dim * seq_len


def step_flops(workload: Workload, layout: Layout) -> int:
    """The matrix products and attention of all ranks in one step, with recomputation, copied KV heads and padding."""
    model = workload.model
    kv_heads = sum(widths(model, layout.tp, index).kv_heads for index in range(layout.tp))
    attention = 2 * (model.heads + kv_heads) * model.head_dim * model.hidden
    down = model.mlp_width * model.hidden
    up = down * (2 if workload.traits.gated_mlp else 1)
    layer = 6 * (attention + up + down) + _attention_flops_per_token(workload, layout)
    if layout.recompute == "full":
        # The backward pass needs the input of the layer's last product, and not its result.
        layer += 2 * (attention + up + workload.traits.recomputes_last_product * down)
    shares = (widths(model, layout.tp, index).vocab for index in range(layout.tp))
    padded_vocab = sum(share + -share % VOCAB_ALIGNMENT for share in shares)
    return workload.tokens_per_step * (model.layers * layer + 6 * padded_vocab * model.hidden)


def _attention_flops_per_token(workload: Workload, layout: Layout) -> int:
    """Two products forward and four backward."""
    model = workload.model
    if not workload.traits.fused_attention:
        products = 6 if layout.recompute == "none" else 8
        return products * 2 * model.heads * model.head_dim * workload.seq_len
    # A fused kernel skips the masked half, makes the scores again in its backward pass, and takes padded heads.
    products = 9 if layout.recompute == "full" else 7
    return products * model.heads * (model.head_dim + -model.head_dim % HEAD_ALIGNMENT) * workload.seq_len
