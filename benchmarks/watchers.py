"""The share of a step that the watchers take, timed where they run.

python benchmarks/watchers.py [KEY=VALUE ...]

A difference between two whole runs would drown in noise far larger than 1%. By default the layout is the watchers'
worst: ZeRO 0, where all state is replicated and must be hashed.
"""

import functools
import json
import statistics
import sys
import sysconfig
import tempfile
import time
from collections import Counter

from meshwright import RunConfig
from meshwright.comm.ledger import Stopwatch
from meshwright.launch.ranks import open_ranks
from meshwright.launch.training import agreed_job, run_loop
from meshwright.parallel.bucket import Bucket
from meshwright.trainer.watching import Watchers
from meshwright.watch import timings
from meshwright.watch.replicas import ReplicaWatcher

PARTS = {
    "replica hashes": [(ReplicaWatcher, "checksums")],
    "NaN tracing": [(Bucket, "_note_own_gradient")],
    "judging": [(Watchers, "before_step"), (Watchers, "after_step")],
    "timing": [(timings.StepTimer, "take"), (timings, "_preempted_s")],
}


def measure(job, context):
    seconds = Counter()

    def timed(part, function):
        def call(*args):
            began = time.perf_counter()
            result = function(*args)
            seconds[part] += time.perf_counter() - began
            return result

        return call

    for part, places in PARTS.items():
        for owner, name in places:
            setattr(owner, name, timed(part, getattr(owner, name)))
    run_loop(job, None, context)

    # The stopwatch wraps other work, so its own cost is timed on nothing, once for each wait of the run.
    stopwatch, began = Stopwatch(), time.perf_counter()
    with stopwatch.running(context.device):
        for _ in range(context.watchdog.ledger.exchanges):
            with stopwatch.timing("nothing"):
                pass
    seconds["timing"] += time.perf_counter() - began
    return json.dumps(seconds)


def main():
    # The ranks find `measure` by its module's name, which must not be __main__.
    from watchers import measure

    with tempfile.TemporaryDirectory() as scratch:
        settings = ["model.source=tiny", f"data.train={sysconfig.get_path('stdlib')}/*.py", "data.seq_len=256"]
        settings += [
            "train.global_batch=32",
            "train.steps=64",
            "layout.dp=2",
            "layout.zero=0",
            "checkpoint.every=never",
        ]
        config = RunConfig.load(None, *settings, *sys.argv[1:], f"run.dir={scratch}")
        with open_ranks(config, None) as ranks:
            seconds = json.loads(ranks.run(functools.partial(measure, agreed_job(config, ranks))))
        with open(f"{scratch}/metrics.jsonl") as lines:  # noqa: PTH123
            step_s = statistics.median(json.loads(line)["step_time_s"] for line in lines)
    print(f"a step takes {step_s * 1e3:.0f} ms; on rank 0, which does the judging:")
    for part, total_s in (*seconds.items(), ("all watchers", sum(seconds.values()))):
        each_s = total_s / config.train.steps
        print(f"{part:16}{each_s * 1e3:7.3f} ms{each_s / step_s:8.2%}")


if __name__ == "__main__":
    main()
