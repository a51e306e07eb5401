"""The matrices that Muon updates."""

from meshwright.spec.model import ModelSpec


def hidden_matrices(model: ModelSpec) -> set[str]:
    """By their full names, the matrices of the layers and of their adapters. Frozen ones may be among them."""
    params = (param for block in range(1, model.layers + 1) for param in model.params(block))
    return {param.name for param in params if len(param.shape) == 2 + param.is_expert}
