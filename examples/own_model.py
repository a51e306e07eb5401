"""A model of your own: post-norm layers, a squared ReLU and learned positions.

From this folder: meshwright train model.factory=own_model:build data.train=TEXT layout.pp=2 layout.dp=2
"""

import torch
from torch import nn

import meshwright


class Layer(nn.Module):
    def __init__(self, width, head_dim):
        super().__init__()
        self.head_dim = head_dim
        self.q, self.k, self.v, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x):
        # The number of heads follows from the tensors, because a tensor rank has only some of them.
        q, k, v = (linear(x).unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for linear in (self.q, self.k, self.v))
        # With this in place of scaled_dot_product_attention, and with position_ids, the model opts into cp.
        mixed = meshwright.attention(q, k, v).transpose(1, 2).flatten(2)
        x = self.attention_norm(x + self.out(mixed))
        return self.mlp_norm(x + self.down(self.up(x).relu().square()))


class Model(nn.Module):
    def __init__(self, vocab, width, layers, positions):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocab, width), nn.Embedding(positions, width)
        self.layers = nn.ModuleList(Layer(width, head_dim=32) for _ in range(layers))
        self.output = nn.Linear(width, vocab, bias=False)
        # data.seq_len defaults to this.
        self.max_position_embeddings = positions
        # With a plan, the model opts into tp.
        self.tp_plan = {f"layers.*.{name}": "colwise" for name in ("q", "k", "v", "up")}
        self.tp_plan |= {f"layers.*.{name}": "rowwise" for name in ("out", "down")}

    def forward(self, ids, position_ids=None):
        if position_ids is None:
            position_ids = torch.arange(ids.shape[1], device=ids.device)
        x = self.tokens(ids) + self.positions(position_ids)
        for layer in self.layers:
            x = layer(x)
        return self.output(x)


def build():
    """257 ids are what the byte tokenizer makes."""
    return Model(vocab=257, width=128, layers=4, positions=256)
