"""Kill and freeze the ranks of a run at random, and check that it still ends on the uninterrupted run's numbers.

python benchmarks/soak.py [--blows 50] [--freezes 0.5] [--kill-every STEPS] [KEY=VALUE ...]

The run is the demo's, changed by the settings given. With --kill-every, the blows are kills at that pace, each at a
random moment of its step, and the run saves every step to memory and only its last to storage.
"""

import argparse
import json
import random
import signal
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

DEMO = Path(__file__).parent.parent / "examples" / "demo.toml"
SHARE_DURING_START = 0.15


class Run:
    def __init__(self, folder, settings):
        self.folder = folder
        data = f"data.train={sysconfig.get_path('stdlib')}/*.py"
        command = [sys.executable, "-m", "meshwright", "train", DEMO, data, *settings, f"run.dir={folder}"]
        with folder.with_suffix(".log").open("w") as log:
            self.process = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT)

    def lines(self, name):
        path = self.folder / f"{name}.jsonl"
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def count(self, *kinds):
        return sum(event["kind"] in kinds for event in self.lines("events"))

    def ranks(self):
        with suppress(psutil.Error):
            return [rank for helper in self.process.children() for rank in helper.children()]
        return []

    def wait_until(self, condition):
        while not condition():
            if self.process.poll() is not None:
                sys.exit(f"The run ended early:\n{self.folder.with_suffix('.log').read_text()}")
            # Reading the logs more often would take a share of the cores from the battered run alone.
            time.sleep(0.1)

    def finish(self):
        if self.process.wait():
            sys.exit(f"The run failed:\n{self.folder.with_suffix('.log').read_text()}")
        return self

    def numbers(self):
        keys = ("step", "loss", "grad_norm", "lr", "batch_digest")
        lines = [[line[key] for key in keys] for line in self.lines("metrics")]
        return lines, (self.folder / "model/model.safetensors").read_bytes()


def strike(run, blow, chance):
    """Send `blow` to some rank, and wait until the launcher has ended that attempt."""
    failures = run.count("failure", "hang")
    run.wait_until(run.ranks)
    chance.choice(run.ranks()).send_signal(blow)
    struck_at = time.monotonic()
    run.wait_until(lambda: run.count("failure", "hang") > failures)
    return struck_at


def wait_for_next_step(run, attempts):
    run.wait_until(lambda: run.count("start") > attempts)
    resumed_at = next((event["step"] for event in reversed(run.lines("events")) if event["kind"] == "restart"), 0)
    run.wait_until(lambda: len(run.lines("metrics")) > resumed_at)


def batter(run, steps, step_s, options):
    """Returns the seconds from a blow to the end of the next step, by signal."""
    chance, recoveries = random.Random(options.seed), {signal.SIGKILL: [], signal.SIGSTOP: []}
    targets = sorted(chance.randrange(1, steps * 9 // 10) for _ in range(options.blows))
    if every := options.kill_every:
        targets, options.freezes = list(range(every // 2, steps - 1, every)), 0
        options.blows = len(targets)
    while targets:
        run.wait_until(lambda: len(run.lines("metrics")) >= targets[0])
        time.sleep(chance.uniform(0, step_s if every else 0.3))
        blows = [signal.SIGSTOP if chance.random() < options.freezes else signal.SIGKILL for _ in range(2)]
        struck_at = strike(run, blows[0], chance)
        del targets[0]
        if twice := targets and not every and chance.random() < SHARE_DURING_START:
            time.sleep(chance.uniform(0, 0.5))
            strike(run, blows[1], chance)
            del targets[0]
        wait_for_next_step(run, attempts=sum(event["kind"] == "start" for event in events_before_last_failure(run)))
        if not twice:
            recoveries[blows[0]].append(time.monotonic() - struck_at)
    return recoveries


def events_before_last_failure(run):
    events = run.lines("events")
    return events[: max(index for index, event in enumerate(events) if event["kind"] in ("failure", "hang"))]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--blows", type=int, default=50)
    parser.add_argument("--freezes", type=float, default=0.5, help="the share of blows that are SIGSTOP")
    parser.add_argument("--kill-every", type=int, metavar="STEPS")
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    settings = [f"train.steps={options.steps}", "model.dropout=0.1", *options.settings]

    with tempfile.TemporaryDirectory() as scratch:
        calm = Run(Path(scratch) / "calm", [*settings, "checkpoint.every=never"]).finish()
        step_s = statistics.median(line["step_time_s"] for line in calm.lines("metrics"))
        saves = ["checkpoint.memory=true", "checkpoint.every=1000000"] if options.kill_every else ["checkpoint.every=2"]
        run = Run(Path(scratch) / "battered", [*saves, "run.max_restarts=20", *settings])
        try:
            recoveries = batter(run, options.steps, step_s, options)
            run.finish()
        finally:
            if run.process.poll() is None:
                for process in [*run.ranks(), run.process]:
                    process.kill()
        # Without the first start, which both runs have and which would flatter the share.
        times = {event["kind"]: event["time"] for event in reversed(run.lines("events"))}
        useful_s = options.steps * statistics.mean(line["step_time_s"] for line in calm.lines("metrics")[1:])
        same = run.numbers() == calm.numbers()
        redone = [event["steps_lost"] for event in run.lines("events") if "steps_lost" in event]
        print(f"{options.blows} blows: {run.count('failure')} deaths and {run.count('hang')} hangs were recorded")
    print(f"losses, norms, batches and final weights equal the uninterrupted run's bit for bit: {same}")
    wall_s = times["finish"] - times["kernels"]
    print(f"goodput {useful_s / wall_s:.0%} ({useful_s:.0f} s of undisturbed steps, in {wall_s:.0f} s from step 1 on)")
    print(f"{sum(redone)} steps of {step_s:.2f} s were redone, and at most {max(redone)} after one blow")
    for blow, seconds in recoveries.items():
        if seconds:
            summary = f"median {statistics.median(seconds):.1f} s, worst {max(seconds):.1f} s"
            print(f"from {blow.name} to the end of the next step: {summary} ({len(seconds)} times)")
    sys.exit(0 if same else 1)


if __name__ == "__main__":
    main()
