"""Modules for `model.factory`, each with a habit that the cut must handle or refuse."""

import random

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from examples.own_model import Model
from meshwright import attention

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


def _with_layers(forward, count=2):
    return Stack(*(type("Layer", (Mlp,), {"forward": forward})() for _ in range(count)))


def _dropped_between(self, x):
    for layer in self.layers:
        x = functional.dropout(layer(x), 0.1, self.training)
    return x


def dropout_between_layers():
    return _variant(through_layers=_dropped_between)


def skip_in_training_only():
    def through_layers(self, x):
        return Stack.through_layers(self, x) + (functional.dropout(x) if self.training else 0)

    return _variant(through_layers=through_layers)


def _sharing(make):
    """The first layer leaves a tensor where the second finds it."""
    shared = {}

    def forward(self, x):
        if self is model.layers[0]:
            shared["extra"] = make(self, x)
        return Mlp.forward(self, x) + shared["extra"]

    return (model := _with_layers(forward))


def shares_values():
    return _sharing(lambda layer, x: x.tanh())


def shares_values_without_a_gradient():
    return _sharing(lambda layer, x: x.detach())


def shares_a_bias():
    return _sharing(lambda layer, x: 2 * layer.down.bias)


def rarely_skipped():
    return _with_layers(lambda self, x: x if self.training and torch.rand(()) < 1e-4 else Mlp.forward(self, x))


def skipped_by_python():
    return _with_layers(lambda self, x: x if self.training and random.random() < 1e-4 else Mlp.forward(self, x))


def _counting(self, x):
    self.calls = self.calls + 1
    return Mlp.forward(self, x) * self.calls


def counts_in_a_buffer():
    model = _with_layers(_counting)
    for layer in model.layers:
        layer.register_buffer("calls", torch.zeros(()))
    return model


def counts_in_an_attribute():
    model = _with_layers(_counting)
    for layer in model.layers:
        layer.calls = 0
    return model


def _normalizing(self, x):
    self.up.weight.data = functional.normalize(self.up.weight.data)
    return Mlp.forward(self, x)


def normalizes_its_weights():
    return _with_layers(_normalizing)


def gradient_hook():
    model = _variant()
    model.output.weight.register_hook(torch.zeros_like)
    return model


def checkpointed():
    return _with_layers(lambda self, x: checkpoint(Mlp.forward, self, x, use_reentrant=False))


def compiled():
    return torch.compile(_variant())


def fp32_logits():
    def forward(self, ids):
        return functional.linear(self.through_layers(self.embedding(ids)).float(), self.output.weight.float())

    model = _variant(forward=forward)
    model.output.bias = None
    return model


def with_a_second_loss():
    return _variant(forward=lambda self, ids: (logits := Stack.forward(self, ids), logits.square().mean()))


def _ours_but_in_the_last(self, x):
    heads = x.unflatten(-1, (2, -1))
    return x + (x.cumsum(1) if self.number == 3 else attention(heads, heads, heads).flatten(2))


def recurrent_in_the_last_layer():
    model = _with_layers(_ours_but_in_the_last, count=4)
    model.forward = lambda ids, position_ids=None: Stack.forward(model, ids)
    for number, layer in enumerate(model.layers):
        layer.number = number
    return model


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


class Bypassing(Mlp):
    def forward(self, x):
        return x + self.up(x).tanh() @ self.down.weight.T + self.down.bias


def bypassed():
    return Stack(Bypassing(), Bypassing())
