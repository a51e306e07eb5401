"""Modules for `model.factory`, each with a habit that the cut must handle or refuse."""

import torch
from torch import nn
from torch.nn import functional

from examples.own_model import Model

WIDTH = 16


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 40), nn.Linear(40, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Odd(nn.Module):
    """A convolution's three dims, a scalar, a frozen matrix, an unused one, a transposed one and a buffer."""

    def __init__(self):
        super().__init__()
        self.convolution, self.gate = nn.Conv1d(WIDTH, WIDTH, 3, padding=2), nn.Parameter(torch.tensor(0.5))
        self.frozen, self.unused = nn.Linear(WIDTH, WIDTH).requires_grad_(False), nn.Linear(WIDTH, 3, bias=False)
        self.transposed = nn.Parameter(torch.randn(WIDTH, WIDTH) / 4)
        self.register_buffer("offset", torch.randn(WIDTH))

    def forward(self, x):
        mixed = self.convolution(x.mT)[..., : x.shape[1]].mT
        return x + self.gate * (self.frozen(mixed).relu_() + self.offset) @ self.transposed


class Stack(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.embedding, self.layers, self.output = (
            nn.Embedding(101, WIDTH),
            nn.ModuleList(layers),
            nn.Linear(WIDTH, 101),
        )

    def forward(self, ids):
        return self.output(self.through_layers(self.embedding(ids)))

    def through_layers(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def _variant(**methods):
    return type("Variant", (Stack,), methods)(Mlp(), Mlp(), Mlp())


def unlike_layers():
    """It is tied, too, and its logits are more than a linear layer's result."""
    model = type("Variant", (Stack,), {"forward": lambda self, ids: Stack.forward(self, ids).log_softmax(-1)})(
        Mlp(), Odd(), nn.LayerNorm(WIDTH), nn.Identity(), Odd(), Mlp()
    )
    model.output.weight = model.embedding.weight
    nn.init.normal_(model.embedding.weight, std=0.3)
    return model


def with_dropout():
    return Stack(*(nn.Sequential(Mlp(), nn.Dropout(0.3)) for _ in range(4)))


def wide():
    return Model(vocab=101, width=256, layers=8, positions=32)


def torch_encoder():
    layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    return nn.ModuleDict({"encoder": nn.TransformerEncoder(layer, 8)})


def wrong_plan():
    """Each rank would normalize its own channels."""
    model = Stack(*(nn.Sequential(nn.Linear(WIDTH, 40), nn.Softmax(-1), nn.Linear(40, WIDTH)) for _ in range(2)))
    model.tp_plan = {"layers.*.0": "colwise", "layers.*.2": "rowwise"}
    return model


def skip_to_the_head():
    return _variant(through_layers=lambda self, x: Stack.through_layers(self, x) + x)


def _scaled_between(self, x):
    for layer in self.layers:
        x = layer(x) * 1.01
    return x


def scaled_between_layers():
    return _variant(through_layers=_scaled_between)


def _damped_between(self, x):
    for layer in self.layers:
        x = layer(x)
        x = x / 2 + x.detach() / 2
    return x


def gradient_damped_between_layers():
    """Its logits are right, cut or not."""
    return _variant(through_layers=_damped_between)


def looped():
    return _variant(through_layers=lambda self, x: Stack.through_layers(self, Stack.through_layers(self, x)))


def shared_between_layers():
    model = _variant()
    model.layers[2].up.weight = model.layers[0].up.weight
    return model


def batch_norm():
    return Stack(Mlp(), nn.Sequential(nn.Flatten(0, 1), nn.BatchNorm1d(WIDTH), nn.Unflatten(0, (2, -1))))


def no_list():
    return nn.Sequential(nn.Embedding(101, WIDTH), nn.Linear(WIDTH, 101))


def returns_a_loss():
    return _variant(forward=lambda self, ids: functional.cross_entropy(Stack.forward(self, ids).mT, ids))


def sees_ahead():
    return _variant(forward=lambda self, ids: Stack.forward(self, ids.flip(1)))


def no_module():
    return "tiny"


def fails():
    raise KeyError("width")
