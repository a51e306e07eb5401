"""Meshwright's training step without the loop around it, and the timing of several steps in turns."""

import json
import operator
import statistics
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from meshwright.comm.mesh import build_mesh
from meshwright.config.settings import RunConfig
from meshwright.models.adapters import with_new_adapters
from meshwright.models.source import open_model_source
from meshwright.models.tuning import tuned
from meshwright.ops.choice import CHOICE
from meshwright.ops.device import synchronize
from meshwright.spec.layout import check_layout, simplest_layout
from meshwright.spec.params import even_share
from meshwright.trainer.batch import Batch, cut_micro_batches
from meshwright.trainer.compiling import decide_compiling
from meshwright.trainer.step import Trainer

CPU = torch.device("cpu")


@dataclass(frozen=True)
class Shape:
    hidden: int
    layers: int
    mlp_width: int
    heads: int = 32
    kv_heads: int = 8
    vocab: int = 128_256
    seq_len: int = 8192
    tied: bool = False
    experts: int = 0
    """With any, the model is a Qwen3-MoE whose experts have the MLP's width, and nothing balances them."""
    top_k: int = 0
    head_dim: int | None = None

    def config(self):
        sparse = {
            "model_type": "qwen3_moe",
            "num_experts": self.experts,
            "num_experts_per_tok": self.top_k,
            "moe_intermediate_size": self.mlp_width,
            "head_dim": self.head_dim or self.hidden // self.heads,
            "norm_topk_prob": True,
            "router_aux_loss_coef": 0.0,
        }
        return {
            "model_type": "llama",
            "hidden_size": self.hidden,
            "num_hidden_layers": self.layers,
            "intermediate_size": self.mlp_width,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "vocab_size": self.vocab,
            "max_position_embeddings": self.seq_len,
            "tie_word_embeddings": self.tied,
            "rms_norm_eps": 1e-5,
            "rope_theta": 500_000.0,
        } | (sparse if self.experts else {})

    @contextmanager
    def settings(self):
        """As words for `meshwright train`. They name a file that lasts as long as the block."""
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "config.json")
            path.write_text(json.dumps(self.config()))
            yield [f"model.source={path}", f"data.seq_len={self.seq_len}"]


class BareStep:
    """Each call trains on the same random batch, and returns the loss and the gradient's norm."""

    def __init__(self, shape, *settings, device=CPU, weights=None):
        with shape.settings() as words:
            self.config = RunConfig.load(None, *words, "train.precision=fp32", "optimizer.schedule=constant", *settings)
            self.model = tuned(open_model_source(self.config.model).spec, self.config)
            # As `train` decides for a new run.
            compiling = decide_compiling(self.config.train, self.model, device.type, {}, operator.call)
        self.config = self.config.replace(train=compiling.settings)
        self.layout, global_batch = simplest_layout(self.config.layout), self.config.train.global_batch
        check_layout(self.layout, self.model, shape.seq_len, global_batch)
        self.mesh = build_mesh(self.layout, self.model, device)
        seed = self.config.train.seed
        self.weights = weights or with_new_adapters(self.model, self.model.random_weights(seed), seed)
        self._trainer = Trainer(self.config, self.model, self.mesh)
        self._trainer.parameters.load(self.weights)
        ids = torch.randint(shape.vocab, (global_batch, shape.seq_len + 1), generator=torch.Generator().manual_seed(0))
        self._rows = even_share(global_batch, self.layout.dp, self.mesh.dp_index)
        self.tokens, self.labels = ids[self._rows, :-1], ids[self._rows, 1:]
        self.global_tokens, self._step = global_batch * shape.seq_len, 0

    def __call__(self):
        self._step += 1
        CHOICE.reset(self.config.train.compile)
        micro_batches = cut_micro_batches(self.mesh, self.tokens, self.labels, self._rows, self._step)
        result = self._trainer.step(Batch(self._step, micro_batches, self.global_tokens))
        return result.loss.item(), result.grad_norm.item()


def timed(work, device=CPU):
    """The seconds until every rank has finished `work`, and what it returned."""

    def settle():
        synchronize(device)
        if device == CPU and dist.is_initialized():
            dist.barrier()

    settle()
    began = time.perf_counter()
    result = work()
    settle()
    return time.perf_counter() - began, result


class Turns(NamedTuple):
    rounds: dict[str, list[float]]
    """Each trial's seconds in every timed round."""
    results: dict[str, list]
    """All that it returned, from the first round of the warm-up on."""

    @property
    def seconds(self):
        return {name: statistics.median(own) for name, own in self.rounds.items()}

    def speed_up(self, ours, theirs):
        """The quartiles of the rounds' own ratios, which a drift in the machine's speed leaves alone."""
        ratios = [other / own for own, other in zip(self.rounds[ours], self.rounds[theirs], strict=True)]
        return statistics.quantiles(ratios) if len(ratios) > 1 else ratios * 3


def take_turns(trials, rounds, warm_up):
    """A trial is a function that returns what `timed` does."""
    history = {name: [] for name in trials}
    for turn in range(warm_up + rounds):
        # Back and forth, so that neither a drift in the machine's speed nor a place in the order favours one.
        for name in reversed(trials) if turn % 2 else trials:
            history[name].append(trials[name]())
    seconds = {name: [s for s, _ in own[warm_up:]] for name, own in history.items()}
    return Turns(seconds, {name: [result for _, result in own] for name, own in history.items()})


def disagreement(ours, theirs):
    """The largest relative difference between two runs' losses and norms. NaN if either has one."""
    ours, theirs = torch.tensor(ours, dtype=torch.float64), torch.tensor(theirs, dtype=torch.float64)
    return (ours / theirs - 1).abs().max().item()


def print_comparison(label, speed_up, difference, target, tolerance):
    """One row of a table, from the quartiles of the speed-up. Returns whether it has a fault."""
    low, median, high = speed_up
    fault = "  UNDER ITS TARGET" * (median < target) + "  NOT THE SAME WORK" * (not difference <= tolerance)
    print(f"{label}{median:9.2f}x{low:7.2f} to{high:5.2f}{difference:18.0e}{fault}", flush=True)
    return bool(fault)
