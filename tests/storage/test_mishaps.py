"""Real jobs on a MinIO of their own, with kills, races and outages."""

import json
import re
import signal
import threading
import time
from contextlib import ExitStack, suppress

import psutil
import pytest
from safetensors.torch import load_file

from meshwright.runlog import lock
from tests.support.attempts import Run, numbers
from tests.support.program import MESHWRIGHT, Program, free_port, planted, read_lines, run, save_tokens, torchrun
from tests.support.store import KEY, SECRET, Bucket, Minio, relay_to

pytestmark = pytest.mark.slow
BRAKE = "if os.path.exists(os.environ['BRAKE']): time.sleep(0.2)"


class Job:
    """Its programs know no path on this machine."""

    def __init__(self, folder, bucket, model):
        self.folder, self.bucket, self.brake = folder, bucket, folder / "brake"
        data = save_tokens(folder / "tokens.npy", 20_000)
        self.sizes = ["data.seq_len=8", "train.global_batch=4", "layout.micro_batch=2", "optimizer.eps=1e-3"]
        self.sizes += ["train.compile=false"]
        self.local = [f"model.source={model}", f"data.train={data}", *self.sizes]
        self.url = f"{bucket.url}/run"
        stored = f"model.source={bucket.upload(model, 'model')}", f"data.train={bucket.upload(data, 'tokens.npy')}"
        self.words = ["train", *stored, *self.sizes, f"run.dir={self.url}"]
        self.brake.touch()
        self.env = planted(folder, BRAKE) | {"OMP_NUM_THREADS": "1", "BRAKE": str(self.brake)} | bucket.env

    def lines(self, name):
        key = f"run/{name}.jsonl"
        return list(map(json.loads, self.bucket.get(key).splitlines())) if key in self.bucket.names(key) else []

    def kinds(self):
        return [line["kind"] for line in self.lines("events")]

    def copy(self):
        return self.bucket.download("run", self.folder / "copy")

    def on_disk(self, pool, *settings):
        return Run(pool, self.folder / "on-disk", *self.local, *settings).attempt().path


@pytest.fixture
def job(tmp_path, bucket, model_folder):
    return Job(tmp_path, bucket, model_folder("llama", num_hidden_layers=2))


def test_two_nodes_are_killed_in_an_upload_resume_on_another_layout_and_export(pool, bucket, model_folder, tmp_path):
    # Each rank's shard takes two parts.
    job = Job(tmp_path, bucket, model_folder("llama", num_hidden_layers=2, intermediate_size=24_000))
    settings, is_uploading, is_over = ["train.steps=6", "checkpoint.every=2"], threading.Event(), threading.Event()

    def hold_the_second_save(method, path):
        if "step-00000004" in path and "partNumber=2" in path and not is_over.is_set():
            is_uploading.set()
            return is_over.wait(60) and 500

    def nodes(name, *layout):
        port = free_port()
        for node in range(2):
            (home := tmp_path / f"{name}-{node}").mkdir()
            own = job.env | relay.env | dict.fromkeys(("HOME", "XDG_CACHE_HOME", "TMPDIR"), str(home))
            command = [*torchrun(port, 2, node, 1), "-m", "meshwright", *job.words, *settings, *layout]
            yield stack.enter_context(Program(*command, env=own, cwd=home))

    with ExitStack() as stack:
        relay = stack.enter_context(relay_to(bucket.server, fault=hold_the_second_save))
        first = list(nodes("first", "layout.dp=2", "layout.zero=1"))
        first[0].wait_until(is_uploading.is_set)
        for process in [process for node in first for process in node.processes()]:
            with suppress(psutil.Error):
                process.kill()
        is_over.set()
        assert bucket.unfinished_uploads()
        for node in list(nodes("second", "layout.tp=2")):
            # A torchrun logs a traceback of its own if the one that hosts the store leaves their exit barrier first.
            assert "Traceback" not in re.sub(r".*/elastic/agent/server/api\.py:\d+\].*", "", node.finish().stderr)
    [restart] = [line for line in job.lines("events") if line["kind"] == "restart"]
    assert (restart["step"], bucket.unfinished_uploads()) == (2, [])
    assert len(bucket.names("run/checkpoints/step-00000004")) == 3
    reference = job.on_disk(pool, *settings)
    expected = [(line["batch_digest"], line["loss"]) for line in read_lines(reference / "metrics.jsonl")]
    found = [(line["batch_digest"], pytest.approx(line["loss"], rel=1e-5)) for line in job.lines("metrics")]
    assert found == expected
    run(*MESHWRIGHT, "export", job.url, f"{bucket.url}/out")
    assert bucket.get("out/model.safetensors") == bucket.get("run/model/model.safetensors")
    weights = [load_file(folder / "model/model.safetensors") for folder in (job.copy(), reference)]
    assert all((weights[0][name] - tensor).norm() <= 1e-5 * tensor.norm() for name, tensor in weights[1].items())


def test_of_two_jobs_that_race_for_one_url_exactly_one_goes_on(pool, job):
    with ExitStack() as stack:
        both = [stack.enter_context(Program(*MESHWRIGHT, *job.words, "train.steps=80", env=job.env)) for _ in "ab"]
        deadline = time.monotonic() + 90
        while all(each.process.poll() is None for each in both) and time.monotonic() < deadline:
            time.sleep(0.1)
        job.brake.unlink()
        winner, loser = sorted((each.finish(None) for each in both), key=lambda each: each.process.returncode)
    assert (winner.process.returncode, loser.process.returncode) == (0, 2)
    assert "is in use by another job" in loser.stderr
    assert job.kinds().count("start") == 1
    assert numbers(job.copy()) == numbers(job.on_disk(pool, "train.steps=80"))


def test_a_job_that_loses_its_lease_stops_and_writes_no_more(job):
    with Program(*MESHWRIGHT, *job.words, "train.steps=1000", "checkpoint.every=2", env=job.env) as program:
        program.wait_until(lambda: "checkpoint" in job.kinds())
        assert json.loads(run(*MESHWRIGHT, "status", job.url, "--json").stdout)["state"] == "running"
        job.bucket.put(f"run/{lock.NAME}", b"another 1 host")
        time.sleep(1)
        published = [key for key in job.bucket.names() if key.endswith("manifest.json")], job.lines("metrics")
        assert "Another job has taken over" in program.finish(1).stderr
    assert ([key for key in job.bucket.names() if key.endswith("manifest.json")], job.lines("metrics")) == published
    assert job.bucket.get(f"run/{lock.NAME}") == b"another 1 host"


@pytest.mark.parametrize("outage", ["frozen", "stopped", "503"])
@pytest.mark.usefixtures("_minio_installed")
def test_nothing_is_lost_to_an_outage_of_thirty_seconds(pool, model_folder, tmp_path, outage):
    settings = ["train.steps=60", "checkpoint.every=5", "checkpoint.keep=20", "layout.dp=2"]
    with Minio(tmp_path / "minio") as server, relay_to(server) as relay:
        job = Job(tmp_path, Bucket(server), model_folder("llama", num_hidden_layers=2))
        with Program(
            *MESHWRIGHT, *job.words, *settings, env=job.env | (relay.env if outage == "503" else {})
        ) as program:
            program.wait_until(lambda: "checkpoint" in job.kinds())
            begin, end = {
                "frozen": [lambda s=s: server.process.send_signal(s) for s in (signal.SIGSTOP, signal.SIGCONT)],
                "stopped": [server.__exit__, server.__enter__],
                "503": [lambda s=s: setattr(relay, "fault", lambda *_: s) for s in (503, None)],
            }[outage]
            begin(), time.sleep(30), end()
            job.brake.unlink()
            console = program.finish().stderr
        assert (job.kinds().count("start"), job.kinds().count("checkpoint")) == (1, 12)
        # A frozen server fails a request only if it drops the connection as it thaws.
        assert "storage" in job.kinds() or outage == "frozen"
        assert KEY not in console and SECRET not in console  # noqa: PT018
        assert numbers(job.copy()) == numbers(job.on_disk(pool, *settings))


def test_with_both_tiers_a_kill_of_rank_0_loses_no_line(pool, job):
    settings = ["train.steps=40", "checkpoint.every=1000", "layout.dp=2"]
    with Program(*MESHWRIGHT, *job.words, *settings, "checkpoint.memory=true", env=job.env) as program:
        program.wait_until(lambda: len(job.lines("metrics")) > 3)
        time.sleep(1)
        program.ranks()[0].kill()
        job.brake.unlink()
        program.finish()
    assert [line["tier"] for line in job.lines("events") if line["kind"] == "restart"] == ["memory"]
    assert numbers(job.copy()) == numbers(job.on_disk(pool, *settings))


def test_check_tries_the_store_and_leaves_nothing(job):
    job.brake.unlink()
    # Its status says whether the speed passed, which depends on the machine.
    verdict = run(*MESHWRIGHT, "check", *job.words[1:], env=job.env, status=None).stdout
    assert re.search(r"Saved step-\d+.*\n(.*\n)*(PASSED|FAILED): ", verdict), verdict
    assert job.bucket.names("run") == []
