"""Every benchmark that needs a GPU. See docs/performance.md.

python benchmarks/gpu.py [--parts bf16 ring] [--shapes 1B] [--tiny]

  bf16, fp8   against compiled torchtitan and its float8, each side at its best micro-batch
  fp8-loss    fp8's final loss on real text against bf16's
  switches    train.one_pass_update and train.cuda_graphs, on and off
  profile     a step by kind of kernel
  ring        the attention of one rank of cp=8 at 64k tokens, against an eighth of the unsplit
  70b         one rank of Llama 3 70B at tp=8, compute only

Each part runs on each of its shapes in a new process. Exits with status 1 if one fails or misses a target.
"""

import argparse
import importlib.metadata
import multiprocessing
import os
import sys
import sysconfig
import time
from functools import partial

import gpu_one_rank
import gpu_runs
import torch
from bare_step import Shape

from meshwright.ops.device import device_name

SHAPES = {
    "1B": Shape(2048, 16, 8192),
    "8B-wide": Shape(4096, 8, 14_336),
    "experts": Shape(2048, 4, 768, kv_heads=4, vocab=151_936, seq_len=4096, experts=128, top_k=8, head_dim=128),
    "launch-bound": Shape(512, 12, 1536, heads=8, kv_heads=4, vocab=32_000, seq_len=512),
    "8B-64k": Shape(4096, 1, 14_336, seq_len=65_536),
    "70B": Shape(8192, 80, 28_672, heads=64),
}
TINY = Shape(64, 2, 192, heads=8, kv_heads=4, vocab=320, seq_len=32)
BOTH = ("1B", "8B-wide")
PARTS = {
    "bf16": (partial(gpu_runs.versus_torchtitan, "bf16"), (*BOTH, "experts")),
    "fp8": (partial(gpu_runs.versus_torchtitan, "fp8"), BOTH),
    "fp8-loss": (gpu_runs.fp8_loss, BOTH),
    "switches": (gpu_runs.switches, (*BOTH, "launch-bound")),
    "profile": (gpu_runs.profile, BOTH),
    "ring": (gpu_one_rank.ring, ("8B-64k",)),
    "70b": (gpu_one_rank.large_model, ("70B",)),
}
TORCHTITAN = {"torch": "2.11", "torchtitan": "0.2.2"}
PEERS = {"bf16": TORCHTITAN, "fp8": TORCHTITAN | {"torchao": "0.17"}}
# Toy sizes say nothing of these parts' targets.
TIMED_TARGETS = ("bf16", "fp8", "ring")


def run_part(part, shape, options):
    sys.stdout.reconfigure(line_buffering=True)
    claims = PARTS[part][0](shape, options)
    judged = not (options.tiny and part in TIMED_TARGETS)
    for claim, holds in claims.items():
        print(f"{'toy' if not judged else 'ok' if holds else 'MISSED':6} {claim}")
    sys.exit(judged and not all(claims.values()))


def missing_peers(parts):
    def is_installed(name, release):
        found = next(iter(importlib.metadata.distributions(name=name)), None)
        return found is not None and found.version.startswith(release)

    needed = {name: release for part in parts for name, release in PEERS.get(part, {}).items()}
    return [f"'{name}=={release}.*'" for name, release in needed.items() if not is_installed(name, release)]


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    add("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    add("--tiny", action="store_true", help="the same code on the CPU at toy size, without torchtitan and CUDA graphs")
    add("--micro-batches", nargs="+", type=int, choices=[1, 2, 4, 8], help="1 2 4 by default; profile takes the first")
    add("--steps", type=int, default=6, help="timed steps, after a few to warm up")
    add("--loss-steps", type=int, help="300 by default")
    add("--text", default=f"{sysconfig.get_path('stdlib')}/*.py", help="data.train for fp8-loss, read as bytes")
    add("--settings", nargs="*", default=[], help="Meshwright's, except in switches")
    options = parser.parse_args()
    options.device = torch.device("cpu") if options.tiny else torch.device("cuda", 0)
    options.micro_batches = options.micro_batches or ([2] if options.tiny else [1, 2, 4])
    if options.loss_steps is None:
        options.loss_steps = 10 if options.tiny else 300
    if min(options.steps, options.loss_steps) < 1:
        parser.error("--steps and --loss-steps must be 1 or more.")
    options.jobs = [(part, name) for part in options.parts for name in PARTS[part][1] if name in options.shapes]
    if not options.jobs:
        parser.error("None of these parts runs on these shapes.")
    if options.tiny:
        options.jobs = [(part, "tiny") for part in dict(options.jobs)]
    elif not torch.cuda.device_count():
        parser.error(f"This needs a GPU, and torch {torch.__version__} sees none. --tiny runs on the CPU.")
    elif missing := missing_peers(part for part, _ in options.jobs):
        parser.error(f"The parts bf16 and fp8 need: pip install {' '.join(missing)}")
    return options


def main():
    options, failed = parse_options(), []
    if options.tiny:
        os.environ["OMP_NUM_THREADS"] = "1"
    print(f"{device_name(options.device)}, torch {torch.__version__}, {' '.join(options.settings) or 'no settings'}")
    for part, name in options.jobs:
        print(f"\n== {part}, {name}", flush=True)
        began, arguments = time.perf_counter(), (part, TINY if options.tiny else SHAPES[name], options)
        process = multiprocessing.get_context("spawn").Process(target=run_part, args=arguments)
        process.start()
        process.join()
        print(f"({time.perf_counter() - began:.0f} s)")
        failed += [f"{part}, {name}"] if process.exitcode else []
    sys.exit(f"\nFailed or missed: {'; '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
