"""Model FLOPs, as the published MFU tables count them: without recomputation."""

from meshwright.spec.model import ModelSpec


def flops_per_token(model: ModelSpec, seq_len: int, causal: bool = False) -> int:
    """Forward and backward. The tables count all of attention; `causal` counts the half that the mask leaves."""
    matmul_parameters = model.layers * model.layer_matmul_parameters + model.output_parameters
    return 6 * matmul_parameters + (6 if causal else 12) * model.layers * model.heads * model.head_dim * seq_len
