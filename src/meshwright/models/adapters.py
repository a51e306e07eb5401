"""LoRA's adapters outside a step: their first values, their merge into the weights, and the folder that peft loads."""

import math

import torch
from torch import Tensor

from meshwright.models.random_init import NormalWeights
from meshwright.parallel.bucket import Reader
from meshwright.spec.model import ModelSpec
from meshwright.spec.params import Box


def with_new_adapters(model: ModelSpec, read: Reader, seed: int, b_gain: float = 0.0) -> Reader:
    """A has the variance that peft gives it. B is zero, so a run begins as the model itself, unless it has a gain."""
    shapes = {name: param.shape for name, param in model.whole_params.items() if param.is_adapter}
    normal, bs = NormalWeights(shapes, 1.0, seed), {b for adapter in model.adapters for b in adapter.bs}

    def read_any(name: str, box: Box) -> Tensor:
        if name not in shapes:
            return read(name, box)
        gain = b_gain if name in bs else 1.0
        return normal(name, box) * (gain / math.sqrt(3 * shapes[name][-1])) if gain else torch.zeros(box.shape)

    return read_any
