"""How long steps wait for token files in an object store, and what memory that takes, at two sizes ten times apart.

python -m benchmarks.object_wait [--delay-ms 50] [--mib 200] [--steps 60] [KEY=VALUE ...]

The store is a MinIO on loopback, behind a relay that delays every request. The run's folder is there too. Both share
the cores with the run. The wait is what the loop spends on getting its batch, after the first step.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from tests.support.store import Bucket, Minio, relay_to

FILE_BYTES = 10 * 2**20


class Waits:
    """A callback that adds the seconds in the batch reader to the metrics."""

    def __init__(self):
        from meshwright.trainer.batch import BatchReader

        self.seconds = 0.0
        for name in ("read", "trouble_ahead"):
            setattr(BatchReader, name, self._timed(getattr(BatchReader, name)))

    def _timed(self, method):
        def timed(*arguments):
            began, result = time.perf_counter(), method(*arguments)
            self.seconds += time.perf_counter() - began
            return result

        return timed

    def after_step(self, run):
        run.log("wait_s", self.seconds)
        self.seconds = 0.0


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--delay-ms", type=float, default=50)
    parser.add_argument("--mib", type=int, default=200)
    parser.add_argument("--steps", type=int, default=60)
    options = parser.parse_args()
    print("| Corpus | Files | Step | Wait | Share | Longest wait | Peak memory | Until step 1 |\n" + "| --- " * 8 + "|")
    with tempfile.TemporaryDirectory() as scratch, Minio(Path(scratch, "minio")) as server:
        bucket, chance = Bucket(server), np.random.default_rng(0)
        for files in (options.mib * 2**20 // FILE_BYTES * times for times in (1, 10)):
            for number in range(files):
                tokens = chance.integers(16, 256, FILE_BYTES // 2, dtype="<u2")
                bucket.put(f"corpus-{files}/{number:05d}.bin", tokens.tobytes())
            words = ["model.source=tiny", "data.seq_len=256", "train.global_batch=16", f"train.steps={options.steps}"]
            words += [f"data.train={bucket.url}/corpus-{files}", f"run.dir={bucket.url}/run-{files}", "run.device=cpu"]
            words += [f"data.cache_dir={scratch}/cache", "run.callbacks=benchmarks.object_wait:Waits"]
            with relay_to(server, options.delay_ms / 1000) as relay:
                began, command = time.time(), [sys.executable, "-m", "meshwright", "train", *words, *options.settings]
                done = subprocess.run(command, env=os.environ | relay.env, capture_output=True, text=True)
            if done.returncode:
                sys.exit(done.stderr)
            lines, events = (
                list(map(json.loads, bucket.get(f"run-{files}/{name}.jsonl").splitlines()))
                for name in ("metrics", "events")
            )
            step_s, wait_s = (np.array([line[key] for line in lines[1:]]) for key in ("step_time_s", "wait_s"))
            ready_s = next(event["time"] for event in events if event["kind"] == "kernels") - began
            cells = [f"{files * FILE_BYTES / 2**20:,.0f} MiB", str(files), f"{step_s.mean() * 1e3:.0f} ms"]
            cells += [f"{wait_s.mean() * 1e3:.2f} ms", f"{wait_s.sum() / step_s.sum():.2%}"]
            cells += [f"{wait_s.max() * 1e3:.0f} ms", f"{lines[-1]['peak_memory_bytes'] / 2**20:.0f} MiB"]
            print(f"| {' | '.join(cells)} | {ready_s:.1f} s |", flush=True)


if __name__ == "__main__":
    main()
