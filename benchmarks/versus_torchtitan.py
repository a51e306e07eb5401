"""Meshwright against compiled torchtitan on one GPU, each at its best micro-batch. See docs/performance.md.

Exits with status 1 if a shape misses the target.
"""

import argparse
import importlib.metadata
import json
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

TARGET = 1.05
TORCHTITAN_VERSION = "0.2.2"
GLOBAL_BATCH = 8
# The first steps compile, and let the allocator settle.
WARM_UP_STEPS = 3


@dataclass(frozen=True)
class Shape:
    hidden: int
    layers: int
    mlp_width: int
    vocab: int = 128_256
    seq_len: int = 8192

    def config(self) -> dict[str, object]:
        return {
            "model_type": "llama",
            "hidden_size": self.hidden,
            "num_hidden_layers": self.layers,
            "intermediate_size": self.mlp_width,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "vocab_size": self.vocab,
            "max_position_embeddings": self.seq_len,
            "tie_word_embeddings": False,
            "rms_norm_eps": 1e-5,
            "rope_theta": 500_000.0,
        }


SHAPES = {"1B": Shape(2048, 16, 8192), "8B-wide": Shape(4096, 8, 14_336)}


class Trial(NamedTuple):
    inputs: Path
    """Holds config.json and tokens.npy, which both sides read."""
    out: Path
    """Where the side is to write metrics.jsonl."""
    seq_len: int
    micro_batch: int
    steps: int


class Result(NamedTuple):
    tokens_per_s: float
    peak_memory_bytes: int
    micro_batch: int

    def __str__(self) -> str:
        return f"{self.tokens_per_s:>9,.0f} tokens/s  {self.peak_memory_bytes / 2**30:5.1f} GiB"


def meshwright_arguments(trial: Trial) -> list[str]:
    settings = {
        "model.source": trial.inputs / "config.json",
        "data.train": trial.inputs / "tokens.npy",
        "data.seq_len": trial.seq_len,
        "train.steps": trial.steps,
        "train.global_batch": GLOBAL_BATCH,
        "train.precision": "bf16",
        "optimizer.schedule": "constant",
        "layout.micro_batch": trial.micro_batch,
        "layout.recompute": "none",
        "checkpoint.every": "never",
        "run.dir": trial.out,
    }
    return ["-m", "meshwright", "train", "--nproc", "1", *(f"{key}={value}" for key, value in settings.items())]


def torchtitan_arguments(trial: Trial) -> list[str]:
    settings = {
        "job.dump_folder": trial.out,
        "training.dataset_path": trial.inputs / "tokens.npy",
        "training.seq_len": trial.seq_len,
        "training.steps": trial.steps,
        "training.global_batch_size": GLOBAL_BATCH,
        "training.local_batch_size": trial.micro_batch,
        "optimizer.lr": 3e-4,
        "lr_scheduler.warmup_steps": 0,
        "lr_scheduler.decay_ratio": 0,
        "activation_checkpoint.mode": "none",
    }
    program = [str(Path(__file__).with_name("torchtitan_side.py")), str(trial.inputs / "config.json")]
    return [*program, "--compile.enable", *(f"--{key}={value}" for key, value in settings.items())]


SIDES = {"meshwright": meshwright_arguments, "torchtitan": torchtitan_arguments}


def measure(side: str, trial: Trial) -> Result | None:
    """In a process of its own. None if it does not fit the card."""
    process = subprocess.run([sys.executable, *SIDES[side](trial)], capture_output=True, text=True, check=False)
    if process.returncode:
        # Meshwright refuses beforehand what it knows will not fit.
        if "CUDA out of memory" in process.stderr or "does not fit at" in process.stderr:
            return None
        raise SystemExit(f"{side} failed:\n{process.stdout}{process.stderr}")
    steps = [json.loads(line) for line in (trial.out / "metrics.jsonl").read_text().splitlines()][WARM_UP_STEPS:]
    speed = statistics.median(step["tokens_per_s"] for step in steps)
    return Result(speed, max(step["peak_memory_bytes"] for step in steps), trial.micro_batch)


def compare(name: str, shape: Shape, micro_batches: list[int], timed_steps: int) -> bool:
    """Whether the target is met. The sides take turns, so that a card that slows as it warms is fair to both."""
    steps, results = WARM_UP_STEPS + timed_steps, {side: [] for side in SIDES}
    with tempfile.TemporaryDirectory() as folder:
        inputs = Path(folder)
        (inputs / "config.json").write_text(json.dumps(shape.config()))
        token_count = steps * GLOBAL_BATCH * (shape.seq_len + 1)
        np.save(inputs / "tokens.npy", np.random.default_rng(0).integers(shape.vocab, size=token_count, dtype=np.int32))
        for micro_batch in micro_batches:
            for side in SIDES:
                with tempfile.TemporaryDirectory() as out:
                    result = measure(side, Trial(inputs, Path(out), shape.seq_len, micro_batch, steps))
                print(f"{name:8} {side}  micro-batch {micro_batch}  {result or 'out of memory'}", flush=True)
                results[side] += [result] if result else []
    if not all(results.values()):
        print(f"{name:8} no ratio: a side fits this card at none of these micro-batches\n")
        return False
    best = {side: max(own) for side, own in results.items()}
    for side, result in best.items():
        print(f"{name:8} {side}  best, at {result.micro_batch}     {result}")
    ratio = best["meshwright"].tokens_per_s / best["torchtitan"].tokens_per_s
    print(f"{name:8} ratio {ratio:.3f}x: {'meets' if ratio >= TARGET else 'misses'} the target of {TARGET}x\n")
    return ratio >= TARGET


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--micro-batches", nargs="+", type=int, choices=[1, 2, 4, 8], default=[1, 2, 4])
    parser.add_argument("--steps", type=int, default=10, help=f"timed steps, after {WARM_UP_STEPS} to warm up")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be 1 or more.")
    if not torch.cuda.device_count():
        parser.error(f"This needs a GPU, and torch {torch.__version__} sees none.")
    if [found.version for found in importlib.metadata.distributions(name="torchtitan")][:1] != [TORCHTITAN_VERSION]:
        parser.error(f"This needs torchtitan {TORCHTITAN_VERSION}: pip install torchtitan=={TORCHTITAN_VERSION}")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, torchtitan {TORCHTITAN_VERSION}\n")
    met = [compare(name, SHAPES[name], options.micro_batches, options.steps) for name in options.shapes]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
