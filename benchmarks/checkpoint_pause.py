"""What a save costs training, beside torch.distributed.checkpoint.async_save, in one process.

python benchmarks/checkpoint_pause.py [--rounds 7] [--dir FOLDER]

On a GPU the model is the 1B benchmark shape. On CPU it has 42 million parameters, for 0.5 GB of state.
"""

import argparse
import json
import os
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from itertools import count
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

from meshwright import RunConfig
from meshwright.cluster.nominal import nominal_cluster
from meshwright.comm.mesh import build_mesh
from meshwright.launch.rendezvous import loopback_interface
from meshwright.launch.survey import locate, survey_hardware
from meshwright.models.presets import PRESETS
from meshwright.ops.device import choose_device_type, device_name, synchronize
from meshwright.runlog.folder import RunFolder
from meshwright.trainer.batch import read_batch
from meshwright.trainer.job import resolve_job
from meshwright.trainer.saving import Checkpointer
from meshwright.trainer.step import Trainer

SHAPES = {
    "cuda": (PRESETS["llama3-1b"] | {"tie_word_embeddings": False}, 8192, 8, 2),
    "cpu": (PRESETS["tiny"] | {"hidden_size": 1024, "intermediate_size": 2304}, 64, 1, 1),
}


class Bench:
    def __init__(self, scratch):
        self.scratch, self.numbers = scratch, count(1)
        self.device = torch.device(choose_device_type("auto"), 0 if torch.cuda.is_available() else None)
        config, seq_len, self.batch, micro_batch = SHAPES[self.device.type]
        (scratch / "config.json").write_text(json.dumps(config))
        np.save(scratch / "tokens.npy", np.random.default_rng(0).integers(256, size=10**6))
        settings = RunConfig(
            model={"source": scratch / "config.json"},
            data={"train": scratch / "tokens.npy", "seq_len": seq_len, "cache_dir": scratch / "cache"},
            train={"global_batch": self.batch, "steps": 10**6},
            layout={"micro_batch": micro_batch},
            checkpoint={"every": 1},
            run={"dir": scratch / "run"},
        )
        cluster = nominal_cluster(survey_hardware(self.device.type, 1, ()), [locate(0, (), None)])
        job, store = resolve_job(settings, cluster, 1), dist.HashStore()
        os.environ["GLOO_SOCKET_IFNAME"] = loopback_interface()
        dist.init_process_group("gloo", store=store, rank=0, world_size=1)
        self.mesh = build_mesh(job.layout, job.source.spec, self.device)
        self.trainer = Trainer(job.config, job.source.spec, self.mesh)
        self.trainer.parameters.load(job.source.spec.random_weights(0))
        self.samples, self.stream = job.samples, job.stream
        job.run_dir.mkdir()
        self.checkpointer = Checkpointer(job, self.mesh, self.trainer, RunFolder(job.run_dir), store)
        self.state = {f"{kind}.{i}": t for kind, tensors in self.trainer.state().items() for i, t in enumerate(tensors)}
        on_cuda = self.device.type == "cuda"
        self.copies = [torch.zeros(t.shape, pin_memory=on_cuda) for t in self.state.values()]
        # Staging in the background would let the next update change what is being copied.
        self.stager = DefaultStager(StagingOptions(on_cuda, False, False, on_cuda))

    def step(self):
        number = next(self.numbers)
        positions = range(number * self.batch, (number + 1) * self.batch)
        self.trainer.step(read_batch(self.mesh, self.samples, positions, number)[0]).loss.item()

    # Each way to save returns a function that says whether it is still flushing.

    def plain_copy(self):
        for copy, tensor in zip(self.copies, self.state.values(), strict=True):
            copy.copy_(tensor, non_blocking=True)
        synchronize(self.device)
        return lambda: False

    def meshwright(self):
        self.checkpointer.save(next(self.numbers), self.stream)
        return lambda: self.checkpointer.is_busy

    def dcp_defaults(self, **options):
        future = dcp.async_save(self.state, checkpoint_id=self.scratch / "dcp", **options)
        future = getattr(future, "upload_completion", future)
        return lambda: not future.done() or future.result() is None

    def dcp_reused_stager(self):
        return self.dcp_defaults(async_stager=self.stager)


def timed(action):
    began = time.perf_counter()
    result = action()
    return time.perf_counter() - began, result


def measure(bench, save):
    step_s = statistics.median(timed(bench.step)[0] for _ in range(5))
    pause_s, is_flushing = timed(save)
    steps_s = [timed(bench.step)[0]]
    while is_flushing():
        steps_s.append(timed(bench.step)[0])
    for folder in ("dcp", "run/checkpoints"):
        shutil.rmtree(bench.scratch / folder, ignore_errors=True)
    os.sync()
    return pause_s, sum(steps_s) - len(steps_s) * step_s, sum(steps_s), step_s


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--dir", help="where to save; by default the system's temporary folder")
    options = parser.parse_args()
    results = defaultdict(list)
    with tempfile.TemporaryDirectory(dir=options.dir) as scratch:
        bench = Bench(Path(scratch))
        # The ways take turns, so that all meet the same noise. The first round only warms them up.
        for _ in range(options.rounds + 1):
            for save in (bench.plain_copy, bench.meshwright, bench.dcp_defaults, bench.dcp_reused_stager):
                results[save.__name__].append(measure(bench, save))
    medians = {name: np.median(rounds[1:], axis=0) for name, rounds in results.items()}
    size_gb = sum(tensor.nbytes for tensor in bench.state.values()) / 1e9
    print(f"{size_gb:.2f} GB of state on {device_name(bench.device)}, torch {torch.__version__}, medians")
    print(f"{'':18}{'pause':>10}{'x copy':>8}{'slowdown':>10}{'flush':>8}{'cost in steps':>15}")
    for name, (pause_s, slowdown_s, flush_s, step_s) in medians.items():
        times = f"{pause_s * 1e3:7.1f} ms{pause_s / medians['plain_copy'][0]:8.2f}{slowdown_s * 1e3:7.0f} ms"
        print(f"{name.replace('_', ' '):18}{times}{flush_s:6.2f} s{(pause_s + slowdown_s) / step_s:15.2f}")
    bench.stager.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
