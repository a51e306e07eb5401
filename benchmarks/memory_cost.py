"""What the tier in memory costs an undisturbed step.

python benchmarks/memory_cost.py [--nodes 2] [--ranks 2] [--steps 120] [KEY=VALUE ...]

One run of the demo's settings, changed by those given, saves after two steps and then not after two, in turns. A save's
cost falls into the next step. With two nodes, which are torchrun agents on loopback, each shard also goes to a peer.
"""

import argparse
import json
import os
import runpy
import socket
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).parent
WARM_UP = 10
SAVE_SECONDS = []


def is_saved(step):
    return step % 4 in (1, 2)


def timed(method):
    def timed_method(*arguments):
        began, result = time.thread_time(), method(*arguments)
        SAVE_SECONDS.append(time.thread_time() - began)
        return result

    return timed_method


class SaveTime:
    """A callback that logs the time that rank 0's threads give to a save."""

    def after_step(self, run):
        run.log("save_cpu_s", sum(SAVE_SECONDS))
        SAVE_SECONDS.clear()


def be_a_rank():
    from meshwright.checkpoint.memory.peers import _Serving
    from meshwright.trainer.memory_saves import MemorySaves

    save = timed(MemorySaves._save)
    MemorySaves._save = lambda saves, run: save(saves, run) if is_saved(run.step) else None
    MemorySaves._complete, _Serving._answer = timed(MemorySaves._complete), timed(_Serving._answer)
    runpy.run_module("meshwright", run_name="__main__")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--nodes", type=int, default=1)
    parser.add_argument("--ranks", type=int, default=16)
    parser.add_argument("--steps", type=int, default=120)
    options = parser.parse_args()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with tempfile.TemporaryDirectory() as scratch:
        words = [HERE.parent / "examples/demo.toml", f"data.train={sysconfig.get_path('stdlib')}/*.py"]
        words += ["checkpoint.memory=true", "checkpoint.every=never", "run.callbacks=__main__:SaveTime"]
        words += [f"train.steps={options.steps}", f"run.dir={scratch}/run", *options.settings]
        launcher = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={options.nodes}"]
        launcher += [f"--nproc-per-node={options.ranks // options.nodes}", f"--master-port={port}"]
        launcher += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1"]
        env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "RES_OPTIONS": "attempts:0"}
        with Path(scratch, "log").open("w+") as log:
            commands = ([*launcher, f"--node-rank={n}", __file__, "train", *words] for n in range(options.nodes))
            nodes = [subprocess.Popen(command, cwd=HERE, env=env, stdout=log, stderr=log) for command in commands]
            if any([node.wait() for node in nodes]):  # noqa: C419
                sys.exit(Path(log.name).read_text())
        lines, events = (
            list(map(json.loads, Path(scratch, f"run/{name}.jsonl").read_text().splitlines()))
            for name in ("metrics", "events")
        )
    times = {
        saved: [line["step_time_s"] for line in lines[WARM_UP:] if is_saved(line["step"] - 1) == saved]
        for saved in (False, True)
    }
    plain_s, saving_s = (statistics.median(times[saved]) for saved in (False, True))
    print(*(event["message"] for event in events if event["kind"] in ("start", "memory_tier")), sep="\n")
    print(f"median step: {plain_s:.3f} s, and {saving_s:.3f} s after a save: {saving_s / plain_s - 1:+.1%}")
    print(f"by the means: {statistics.mean(times[True]) / statistics.mean(times[False]) - 1:+.1%}")
    cpu_s = statistics.median(line["save_cpu_s"] for line in lines[WARM_UP:] if is_saved(line["step"] - 1))
    print(f"rank 0's processor time for a save: {cpu_s * 1e3:.0f} ms, {cpu_s / plain_s:.1%} of a step")


if __name__ == "__main__":
    be_a_rank() if "LOCAL_RANK" in os.environ else main()
