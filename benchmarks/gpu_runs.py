"""The parts of gpu.py that run a whole trainer, each run in a process of its own."""

import json
import statistics
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from bare_step import disagreement
from kernel_profile import print_profile

GLOBAL_BATCH = 8
# The first steps compile, and let the allocator settle.
WARM_UP_STEPS = 3
SPEED_TARGETS = {"bf16": 1.12, "fp8": 1.08}
LOSS_TOLERANCE = 0.01
LOSS_SEQ_LEN = 2048
SWITCHES = ("train.one_pass_update", "train.cuda_graphs")
# What torchtitan advises: one scale a tensor, and the output layer left in bf16, as Meshwright leaves it.
_FLOAT8 = ["--model.converters=quantize.linear.float8", "--quantize.linear.float8.filter_fqns=output"]


class Speed(NamedTuple):
    tokens_per_s: float
    peak_memory_bytes: int

    @classmethod
    def of(cls, metrics):
        median = statistics.median(step["tokens_per_s"] for step in metrics[WARM_UP_STEPS:])
        return cls(median, max(step["peak_memory_bytes"] for step in metrics))

    def __str__(self):
        return f"{self.tokens_per_s:>9,.0f} tokens/s  {self.peak_memory_bytes / 2**30:5.1f} GiB"


class Runs:
    """Both trainers on one shape, and by default on the same random tokens. A run that does not fit returns None."""

    def __init__(self, shape, steps, device, folder):
        self._shape, self._steps, self._device = shape, steps, device
        self._config, self._tokens = folder / "config.json", folder / "tokens.npy"
        self._config.write_text(json.dumps(shape.config()))
        count = steps * GLOBAL_BATCH * (shape.seq_len + 1)
        np.save(self._tokens, np.random.default_rng(0).integers(shape.vocab, size=count, dtype=np.int32))

    def meshwright(self, precision, micro_batch, *changes, examine=lambda run_dir: None):
        settings = {
            "model.source": self._config,
            "data.train": self._tokens,
            "data.seq_len": self._shape.seq_len,
            "data.cache_dir": self._config.with_name("cache"),
            "train.steps": self._steps,
            "train.global_batch": GLOBAL_BATCH,
            "train.precision": precision,
            "optimizer.schedule": "constant",
            "layout.micro_batch": micro_batch,
            "layout.recompute": "none",
            "checkpoint.every": "never",
            "run.device": self._device.type,
            "run.max_restarts": 0,
        }
        words = ["-m", "meshwright", "train", "--nproc", "1", *(f"{key}={value}" for key, value in settings.items())]
        return _run([*words, *changes], "run.dir", examine)

    def torchtitan(self, precision, micro_batch):
        settings = {
            "training.dataset_path": self._tokens,
            "training.seq_len": self._shape.seq_len,
            "training.steps": self._steps,
            "training.global_batch_size": GLOBAL_BATCH,
            "training.local_batch_size": micro_batch,
            "optimizer.lr": 3e-4,
            "lr_scheduler.warmup_steps": 0,
            "lr_scheduler.decay_ratio": 0,
            "activation_checkpoint.mode": "none",
        }
        words = [Path(__file__).with_name("torchtitan_side.py"), self._config, "--compile.enable"]
        words += [f"--{key}={value}" for key, value in settings.items()] + (_FLOAT8 if precision == "fp8" else [])
        return _run(words, "--job.dump_folder")


def _run(words, folder_key, examine=lambda run_dir: None):
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, *words, f"{folder_key}={out}"]
        process = subprocess.run(command, capture_output=True, text=True, check=False)
        if process.returncode:
            # Meshwright refuses beforehand what it knows will not fit.
            if "CUDA out of memory" in process.stderr or "does not fit at" in process.stderr:
                return None
            sys.exit(f"{' '.join(map(str, command))} failed:\n{process.stdout}{process.stderr}")
        examine(Path(out))
        return [json.loads(line) for line in Path(out, "metrics.jsonl").read_text().splitlines()]


@contextmanager
def _runs(shape, steps, options):
    with tempfile.TemporaryDirectory() as folder:
        yield Runs(shape, steps, options.device, Path(folder))


def _must_fit(metrics):
    return metrics or sys.exit("This shape does not fit the card.")


def versus_torchtitan(precision, shape, options):
    """The sides take turns, so that a card that slows as it warms is fair to both."""
    with _runs(shape, WARM_UP_STEPS + options.steps, options) as runs:
        sides = {"meshwright": lambda *trial: runs.meshwright(*trial, *options.settings)}
        if options.device.type == "cuda":
            sides["torchtitan"] = runs.torchtitan
        speeds = {side: [] for side in sides}
        for micro_batch in options.micro_batches:
            for side, run in sides.items():
                metrics = run(precision, micro_batch)
                speeds[side] += [Speed.of(metrics)] if metrics else []
                print(f"{side}  micro-batch {micro_batch}  {speeds[side][-1] if metrics else 'out of memory'}")
    if "torchtitan" not in speeds:
        print("torchtitan was not run: it needs a GPU.")
        return {}
    return judge_speeds(precision, speeds["meshwright"], speeds["torchtitan"])


def judge_speeds(precision, ours, theirs):
    """In bf16, a run counts only if it takes no more memory than torchtitan's fastest."""
    if not (ours and theirs):
        return {"no ratio: a side fits this card at none of these micro-batches": False}
    rival, target = max(theirs), SPEED_TARGETS[precision]
    lean = [speed for speed in ours if speed.peak_memory_bytes <= rival.peak_memory_bytes]
    best = max(lean if lean and precision == "bf16" else ours)
    ratio, memory = best.tokens_per_s / rival.tokens_per_s, best.peak_memory_bytes / rival.peak_memory_bytes
    claims = {f"{ratio:.3f}x torchtitan's best tokens/s, for a target of {target}x": ratio >= target}
    if precision == "bf16":
        claims[f"{memory:.2f}x its peak memory, for a target of 1x or less"] = memory <= 1
    return claims


def fp8_loss(shape, options):
    """The final loss is the mean over the last tenth of the steps. Both runs see the same batches."""
    steps = options.loss_steps
    text = [f"data.train={options.text}", "optimizer.schedule=cosine", f"optimizer.warmup_steps={steps // 10}"]
    final = {}
    with _runs(replace(shape, seq_len=min(shape.seq_len, LOSS_SEQ_LEN)), steps, options) as runs:
        for precision in ("bf16", "fp8"):
            losses = [step["loss"] for step in _must_fit(runs.meshwright(precision, 4, *text, *options.settings))]
            tenths = [tenth.mean() for tenth in np.array_split(losses, min(10, steps))]
            print(f"{precision:5} mean loss by tenth of {steps} steps:", *(f"{loss:.4f}" for loss in tenths))
            final[precision] = tenths[-1]
    gap = final["fp8"] / final["bf16"] - 1
    claim = f"fp8's final loss is {gap:+.2%} from bf16's, for a target of {LOSS_TOLERANCE:.0%}"
    return {claim: abs(gap) <= LOSS_TOLERANCE}


def switches(shape, options):
    """Each alone, and both. None may change the losses by more than bf16's rounding does."""
    combinations = [(), SWITCHES[:1], SWITCHES[1:], SWITCHES]
    if options.device.type == "cpu":
        print("train.cuda_graphs was not run: it needs a GPU.")
        combinations = combinations[:2]
    claims, plain = {}, None
    with _runs(shape, WARM_UP_STEPS + options.steps, options) as runs:
        for chosen in combinations:
            name = " and ".join(chosen) or "neither"
            metrics = _must_fit(runs.meshwright("bf16", 1, *(f"{key}={key in chosen}".lower() for key in SWITCHES)))
            plain = plain or metrics
            speed = Speed.of(metrics)
            print(f"{speed}  {speed.tokens_per_s / Speed.of(plain).tokens_per_s:.3f}x  {name}")
            if chosen:
                gap = disagreement(*([step["loss"] for step in run] for run in (metrics, plain)))
                claims[f"with {name}, the losses differ by {gap:.0e}"] = gap <= LOSS_TOLERANCE
    return claims


def profile(shape, options):
    step, micro_batch = WARM_UP_STEPS + 1, options.micro_batches[0]

    def examine(run_dir):
        print_profile(run_dir / "traces" / f"step-{step}-rank-0.json", options.device)

    with _runs(shape, step, options) as runs:
        for precision in SPEED_TARGETS:
            print(f"{precision}, micro-batch {micro_batch}")
            changes = [*options.settings, f"run.profile_steps={step}"]
            _must_fit(runs.meshwright(precision, micro_batch, *changes, examine=examine))
    return {}
