"""The batch script runs under bash, with small programs in the places of srun and scontrol."""

import json
import os
import re
import signal
import sys

import pytest
from typer.testing import CliRunner

from meshwright.cli.app import app
from meshwright.errors import InputError
from meshwright.models.presets import PRESETS
from tests.support.attempts import events
from tests.support.program import ON_LOOPBACK, ROOT, Program, free_port, read_lines, save_tokens

BASE = ("model.source=tiny", "data.train=tokens.npy", "data.seq_len=16", "run.dir=run")
ODD = 'it\'s "$HOME" `id` $(touch planted); 100%j \\ é\r\n#SBATCH --nodes=9\n*'
SCONTROL = """#!/bin/bash
if [[ $1 == show ]]; then printf '127.0.0.1\\nsecond-node\\n'; else echo "$@" >> "$STAGE/scontrol.log"; fi
"""
# Starts two real ranks, and passes USR1 on to them.
REAL_SRUN = """#!/bin/bash
shift
for n in 0 1; do SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=$n SLURM_LOCALID=$n MASTER_PORT=$FREE_PORT "$@" & done
trap 'kill -USR1 $(jobs -p)' USR1
until wait; do :; done
"""
# Plays the next attempt of a list: its events, a signal to the batch script, and its status.
PLAYED_SRUN = f"""#!{sys.executable}
import json, os, signal, sys
from pathlib import Path
calls = Path(os.environ["STAGE"], "srun.log")
with calls.open("a") as file:
    print(json.dumps([os.getcwd(), os.environ["MASTER_ADDR"], *sys.argv[2:]]), file=file)
*acts, status = json.loads(os.environ["ATTEMPTS"])[len(calls.read_text().splitlines()) - 1].split()
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
for act in acts:
    if act.startswith("SIG"):
        os.kill(os.getppid(), getattr(signal, act))
        assert signal.sigtimedwait([signal.SIGUSR1], 30 if act == "SIGUSR1" else 0.2) or act != "SIGUSR1"
    else:
        Path(os.environ["RUN_DIR"]).mkdir(exist_ok=True)
        with Path(os.environ["RUN_DIR"], "events.jsonl").open("a") as file:
            print(json.dumps({{"kind": act, "would_recur": act == "non_finite"}}), file=file)
sys.exit(int(status))
"""


@pytest.fixture(autouse=True)
def _in_a_folder_with_data(tmp_path, monkeypatch):
    save_tokens(tmp_path / "tokens.npy", 40_000)
    monkeypatch.chdir(tmp_path)


def slurm(*words):
    result = CliRunner().invoke(app, ["slurm", *words], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def options(*words):
    return dict(re.findall(r"(?m)^#SBATCH --([\w-]+)=?(.*)$", slurm(*words).stdout))


def submit(stage, script, srun, **env):
    (stage / "bin").mkdir(exist_ok=True)
    for name, text in (("srun", srun), ("scontrol", SCONTROL), ("job", script)):
        (stage / "bin" / name).write_text(text)
        (stage / "bin" / name).chmod(0o755)
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n[1-2]", "PATH": f"{stage / 'bin'}:{os.environ['PATH']}"}
    return Program(stage / "bin/job", env=ON_LOOPBACK | job | {"STAGE": str(stage), **env}, cwd="/")


def requeues(stage):
    log = stage / "scontrol.log"
    return log.read_text().count("requeue 7\n") if log.exists() else 0


@pytest.mark.slow
def test_a_job_saves_at_the_signal_is_requeued_and_finishes(tmp_path):
    (tmp_path / "run.toml").write_text("train.steps = 100000")
    script = slurm("run.toml", *BASE, "run.device=cpu", "layout.tp=2", "--nodes=2").stdout
    with submit(tmp_path, script, REAL_SRUN, FREE_PORT=str(free_port())) as job:
        job.wait_until(lambda: read_lines(tmp_path / "run/metrics.jsonl"))
        job.process.send_signal(signal.SIGUSR1)
        job.finish()
    saved = len(read_lines(tmp_path / "run/metrics.jsonl"))
    assert (tmp_path / f"run/checkpoints/step-{saved:08}/manifest.json").exists()
    assert requeues(tmp_path) == 1

    (tmp_path / "run.toml").write_text(f"train.steps = {saved + 2}")
    with submit(tmp_path, script, REAL_SRUN, FREE_PORT=str(free_port())) as job:
        assert f"Resuming from the checkpoint of step {saved}" in job.finish().stderr
    assert requeues(tmp_path) == 1
    assert (tmp_path / "run/model/config.json").exists()


@pytest.mark.slow
def test_a_script_that_commit_ad0ccc9_printed_still_reads_the_events(tmp_path):
    script = (ROOT / "tests/fixtures/sbatch-v1.sh").read_text().replace("/opt/venv/bin/python", sys.executable)
    script = re.sub("/data/(mixture|job)", str(tmp_path), script)
    for settings, status, attempts in (("optimizer.lr=1e40", 1, 1), ("train.steps=2", 0, 2), ("train.steps=2", 0, 2)):
        more = script.replace("data.train=web.npy", f"data.train=tokens.npy {settings}")
        with submit(tmp_path, more, '#!/bin/bash\nshift\nexec "$@"') as job:
            job.finish(status)
        assert (len(events(tmp_path / "run", "start")), requeues(tmp_path)) == (attempts, 0)


def test_words_in_a_message_decide_nothing(tmp_path):
    changes = {"x": "}", "kind": "finish", "would_recur": True}
    forged = json.dumps({"kind": "spike", "message": '\\"} "kind": "finish" \\', "changes": changes})
    srun = f"#!/bin/bash\nmkdir -p run; echo '{forged}' >> run/events.jsonl"
    with submit(tmp_path, slurm(*BASE, "--nodes=1").stdout, srun) as job:
        job.finish()
    assert requeues(tmp_path) == 1


@pytest.mark.parametrize(
    ("attempts", "status", "is_requeued"),
    [
        (["checkpoint SIGUSR1 finish 0"], 0, False),
        (["checkpoint 137", "SIGUSR1 1"], 0, True),
        (["start SIGUSR1 0"], 1, False),
        (["start stop 0"], 0, True),
        (["SIGTERM checkpoint stop 0"], 143, False),
        (["2"], 2, False),
        (["0"], 0, False),
        (["checkpoint non_finite 143"], 1, False),
        (["1", "1", "1"], 1, False),
        (["1", "1", "checkpoint 1", "1", "finish 0"], 0, False),
    ],
    ids=[
        "it ends just as the time does",
        "a failure as the time ends",
        "a job too short to save is not requeued for ever",
        "a preemption's grace period",
        "scancel",
        "bad input",
        "a run that had finished before",
        "a failure that would recur",
        "too many restarts",
        "a checkpoint resets their count",
    ],
)
def test_what_follows_an_attempt(tmp_path, attempts, status, is_requeued):
    script = slurm(*BASE, "--nodes=1", "--max-restarts=2").stdout
    (tmp_path / "run").mkdir()
    earlier_jobs = ({"kind": "checkpoint"}, {"kind": "finish"}, {"kind": "failure", "would_recur": True})
    (tmp_path / "run/events.jsonl").write_text("".join(json.dumps(event) + "\n" for event in earlier_jobs))
    with submit(tmp_path, script, PLAYED_SRUN, ATTEMPTS=json.dumps(attempts), RUN_DIR="run") as job:
        assert "Traceback" not in job.finish(status).stderr
    assert (len(read_lines(tmp_path / "srun.log")), requeues(tmp_path)) == (len(attempts), is_requeued)


def test_users_values_reach_the_program_as_they_were_typed(tmp_path, monkeypatch):
    (folder := tmp_path / ODD).mkdir()
    monkeypatch.chdir(folder)
    save_tokens(folder / f"{ODD}.npy", 100)
    (folder / "my 'run' $x.toml").write_text(f"run.dir = {json.dumps(ODD)}")
    words = ["my 'run' $x.toml", "model.source=tiny", f"data.train={ODD}.npy"]
    script = slurm(*words, "--nodes=1").stdout
    assert "\r" not in script
    assert re.findall(r"(?m)^#SBATCH --nodes.*", script) == ["#SBATCH --nodes=1"]
    with submit(tmp_path, script, PLAYED_SRUN, ATTEMPTS='["finish 0"]', RUN_DIR=ODD) as job:
        job.finish()
    command = [sys.executable, "-m", "meshwright", "train", *words, f"run.dir={folder / ODD}/"]
    assert read_lines(tmp_path / "srun.log") == [[str(folder), "127.0.0.1", *command]]
    assert not [path for path in tmp_path.rglob("*") if path.name == "planted"]
    assert requeues(tmp_path) == 0


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("", {"nodes": "2", "ntasks-per-node": "8", "gres": "gpu:8", "exclusive": "", "time": None, "requeue": ""}),
        ("", {"signal": "B:USR1@300", "open-mode": "append", "output": "run-%j.log"}),
        ("run.cluster=gb200-nvl72", {"gres": "gpu:4"}),
        ("layout.tp=2 layout.dp=2", {"gres": "gpu:2"}),
        ("run.device=cpu layout.tp=2 layout.pp=2", {"ntasks-per-node": "2", "gres": None}),
        ("--gpus-per-node=1 --cpus-per-task=12", {"gres": "gpu:1", "cpus-per-task": "12", "exclusive": None}),
        ("--time=36h --notice=10min", {"time": "1-12:00:00", "signal": "B:USR1@600"}),
        ("--time=1-12:00:00 --partition=a,b", {"time": "1-12:00:00", "partition": "a,b"}),
        ("--time=230s", {"time": "0-00:04:00", "signal": "B:USR1@60"}),
    ],
)
def test_what_is_asked_of_slurm(words, expected):
    found = options(*BASE, "--nodes=2", *words.split())
    assert {name: found.get(name) for name in expected} == expected


def test_sbatch_gets_its_own_quoting(tmp_path):
    found = options(*BASE, "--nodes=1", "--log", '50%j "a" #1.txt', "--account", "lab $1")
    assert (found["output"], found["account"]) == (f'"{tmp_path}/50%%j \\"a\\" #1.txt"', '"lab $1"')


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("layout.tq=2", "Did you mean layout.tp"),
        ("layout.tp=3", "needs a multiple of 3 ranks, and there are 16"),
        ("model.source=llama3-405b run.cluster=dgx-h100", "does not fit"),
        ("model.source=tinny", "not a file, a folder"),
        ("data.train=tokens.npy:1,tokns.npy:1", "tokns.npy does not exist"),
        ("data.tokenizer=nowhere", "nowhere"),
        ("run.dir=.", "is not a run's folder"),
        ("run.profile_steps=101", "the run ends at"),
        ("run.device=cpu run.cluster=dgx-h100", "describes cuda devices"),
        ("run.max_restarts=1", "give --max-restarts"),
        ("run.wandb=true", "does not name a project"),
        ("checkpoint.every=never", "would begin again"),
        ("--time=4:00", "a duration with its unit"),
        ("--time=1m --notice=30s", "leaves no time to train"),
        ("--notice=1d", "Slurm's most"),
        ("--partition=a\nb", "one line of text"),
        ("--log=a\\b", "without a backslash"),
        ("--log=absent/job.log", "a folder that exists"),
    ],
)
def test_what_would_fail_is_refused_before_the_queue(words, message):
    with pytest.raises(InputError, match=message):
        slurm(*BASE, "--nodes=2", *words.split(" "))


def test_data_on_a_file_system_that_only_the_nodes_have_is_a_warning():
    assert "cannot be found from here" in slurm(*BASE, "data.train=/nodes-only/corpus", "--nodes=1").stderr


# As srun with Pyxis would, it takes its options off, and then runs the rest.
RECORDING = """#!/bin/bash
printf '%s\\0' "$@" > "$STAGE/$(basename "$0").words"
while [[ $1 == -* || $1 == exec || $1 == *.sif ]]; do shift; done
exec "$@"
"""
FINISHING_PYTHON = """#!/bin/bash
printf '%s\\0' "$@" > "$STAGE/python.words"
echo '{"kind": "finish"}' >> "$RUN_DIR/events.jsonl"
"""


def play(stage, script, run_dir):
    """The words that each program got."""
    (stage / "bin").mkdir()
    for name, text in (("apptainer", RECORDING), ("singularity", RECORDING), ("python3", FINISHING_PYTHON)):
        (stage / "bin" / name).write_text(text)
        (stage / "bin" / name).chmod(0o755)
    with submit(stage, script, RECORDING, RUN_DIR=str(run_dir)) as job:
        job.finish()
    assert requeues(stage) == 0
    return {path.stem: path.read_bytes().decode().split("\0")[:-1] for path in stage.glob("*.words")}


def test_pyxis_gets_the_image_the_mounts_and_the_folder(tmp_path, tmp_path_factory):
    host = tmp_path_factory.mktemp("host")
    save_tokens(host / "web.npy", 100)
    words = ["model.source=tiny", "data.train=/mounted/web.npy", "run.dir=/results/run"]
    mounts = [f"--container-mounts={host}:/mounted:ro,/etc", f"--container-mounts={host}:/results"]
    printed = slurm(*words, "--nodes=2", "--container-image=nvcr.io#nvidia/pytorch:25.06-py3", *mounts)
    assert ("warning" in printed.stderr, sys.executable in printed.stdout) == (False, False)
    assert play(tmp_path, printed.stdout, host / "run")["srun"] == [
        "--kill-on-bad-exit=1",
        "--container-image=nvcr.io#nvidia/pytorch:25.06-py3",
        f"--container-mounts={host}:/mounted:ro,/etc:/etc,{host}:/results,{tmp_path}:{tmp_path}",
        f"--container-workdir={tmp_path}",
        *("python3", "-m", "meshwright", "train", *words),
    ]


@pytest.mark.parametrize(
    ("more", "program", "gpus"),
    [([], "apptainer", ["--nv"]), (["--container-runtime=singularity", "run.device=cpu"], "singularity", [])],
)
def test_apptainer_runs_a_sif_file_and_sees_the_run_s_folder(tmp_path, tmp_path_factory, more, program, gpus):
    (tmp_path / "my image.sif").touch()
    run_dir = tmp_path_factory.mktemp("scratch") / "new run"
    script = slurm(*BASE, f"run.dir={run_dir}", "--nodes=1", "--container-image=my image.sif", *more).stdout
    given = play(tmp_path, script, run_dir)[program]
    binds = f"--bind={tmp_path}:{tmp_path},{run_dir}:{run_dir}"
    assert given[: given.index("python3")] == ["exec", *gpus, binds, f"--pwd={tmp_path}", f"{tmp_path}/my image.sif"]


def test_srun_s_options_and_another_python_stay_text(tmp_path):
    (tmp_path / "run").mkdir()
    python = tmp_path / "it's $HOME"
    python.write_text(FINISHING_PYTHON)
    python.chmod(0o755)
    comment = ODD.replace(" --", " ")
    more = [f"--srun=--comment={comment}", "--srun", "--cpu-bind none", "--srun=-l", f"--python=./{python.name}"]
    given = play(tmp_path, slurm(*BASE, "--nodes=1", *more).stdout, tmp_path / "run")
    assert given["srun"][1:5] == [f"--comment={comment}", "--cpu-bind=none", "-l", str(python)]
    assert given["python"] == ["-m", "meshwright", "train", *BASE]
    assert not (tmp_path / "planted").exists()


@pytest.mark.parametrize(
    ("given", "lines", "gone"),
    [
        (["--qos high", "-C h100&ib", "--contiguous"], ["--qos=high", '-C"h100&ib"', "--contiguous"], []),
        (['--comment=a "b" #c'], ['--comment="a \\"b\\" #c"'], []),
        (["--mem=200G", "--gres=gpu:h100:8"], ["--mem=200G", "--gres=gpu:h100:8"], ["--mem=0", "--gres=gpu:8"]),
        (["--mem-per-gpu=9G", "--gpus-per-node=8"], ["--exclusive"], ["--mem=0", "--gres=gpu:8"]),
        (["--gres=lscratch:50"], ["--gres=gpu:8,lscratch:50"], ["--gres=gpu:8"]),
    ],
)
def test_sbatch_s_options_replace_the_usual_ones_of_their_kind(given, lines, gone):
    script = slurm(*BASE, "--nodes=1", *(f"--sbatch={text}" for text in given)).stdout
    found = set(re.findall(r"(?m)^#SBATCH (.*)", script))
    assert found & {*lines, *gone} == set(lines)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--sbatch=qos=high"], "is not one option"),
        (["--srun=--label --mpi=pmix"], "is not one option"),
        (["--sbatch=--comment=a\n#SBATCH"], "one line of text"),
        (["--sbatch=-t 5"], "Give it --time instead"),
        (["--srun=--ntasks-per-node=1"], "Give it --nproc instead"),
        (["--srun=--container-image=a"], "Give it --container-image instead"),
        (["--sbatch=--no-requeue"], "requeues itself"),
        (["--srun=--export=A=1"], "--export=ALL,"),
        (["--python="], "one program"),
        (["--container-mounts=/etc"], "no effect without --container-image"),
        (["--container-image=a", "--container-runtime=docker"], "one of pyxis"),
        (["--container-image=a.sif", "--container-runtime=pyxis"], "Pyxis does not run"),
        (["--container-image=a", "--container-mounts=/etc:etc"], "an absolute path"),
        (["--container-image=a", "--container-mounts=/etc:/out:ro", "run.dir=/out/run"], "read-only"),
        (["--container-image=a", "--container-mounts=.:/in", "data.train=/in/tokns.npy"], "tokns.npy does not exist"),
        (["--container-image=a", "run.dir=/scratch/a,b"], "cannot be mounted"),
        (["--container-image=a", "model.source=tinny"], "not a file, a folder"),
    ],
)
def test_options_that_would_spoil_the_job_are_refused(words, message):
    with pytest.raises(InputError, match=message):
        slurm(*BASE, "--nodes=1", *words)


@pytest.mark.parametrize(
    ("words", "warning"),
    [
        ("--container-image=a model.source=/only/inside", "/only/inside is under no mount"),
        ("--container-image=a data.train=/usr/inside.npy", "/usr/inside.npy is under no mount"),
        ("--container-image=absent.sqsh", "absent.sqsh cannot be found"),
        ("--python=/nodes/bin/python", "is no program here"),
        ("--python=python3 run.callbacks=only_there:Stop", "unless its Python has"),
        ("--python=python3 model.factory=only_there:build", "This Python cannot open only_there:build"),
    ],
)
def test_what_only_the_job_may_have_is_a_warning(words, warning):
    assert warning in slurm(*BASE, "--nodes=1", *words.split()).stderr


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    def refuse(*_):
        pytest.fail("The script must be printed without the network.")

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("socket.getaddrinfo", refuse)
    monkeypatch.setattr("socket.socket.connect", refuse)
    return tmp_path / "hub"


ON_THE_HUB = ("model.source=lab/model", "data.tokenizer=lab/words", "data.train=hf://datasets/lab/web/*.parquet")


@pytest.mark.usefixtures("hub_cache")
def test_nothing_is_downloaded_and_what_is_left_unchecked_is_said():
    printed = slurm(*ON_THE_HUB, "--nodes=2")
    assert "'data.train=hf://datasets/lab/web/*.parquet'" in printed.stdout
    for word in ON_THE_HUB:
        assert re.search(re.escape(word.partition("=")[2]) + ".*not checked", printed.stderr)
    for setting, message in (("layout.tp=3", "a multiple of 3"), ("run.profile_steps=101", "the run ends at")):
        with pytest.raises(InputError, match=message):
            slurm(*ON_THE_HUB, setting, "--nodes=2")


def test_a_config_in_the_hub_s_cache_is_checked(hub_cache):
    (snapshot := hub_cache / "models--lab--model/snapshots/abc").mkdir(parents=True)
    (snapshot / "config.json").write_text(json.dumps(PRESETS["llama3-405b"]))
    (hub_cache / "models--lab--model/refs").mkdir()
    (hub_cache / "models--lab--model/refs/main").write_text("abc")
    with pytest.raises(InputError, match="lab/model does not fit"):
        slurm(*ON_THE_HUB, "run.cluster=dgx-h100", "--nodes=1")


# Runs one keeper, or else two ranks, all of which end with the first that fails.
TWO_STEPS_SRUN = """#!/bin/bash
if [[ $1 == --overlap ]]; then shift 3; exec "$@"; fi
shift
for n in 0 1; do SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=$n SLURM_LOCALID=$n MASTER_PORT=$FREE_PORT "$@" & done
wait -n && wait -n || { kill -9 $(jobs -p); wait; exit 1; }
"""
KILLING = """import os
class Kill:
    def after_step(self, run):
        if run.step % 3 == 0 and not os.path.exists(str(run.step)):
            os.mkdir(str(run.step)), os.kill(os.getpid(), 9)
"""


@pytest.mark.slow
def test_a_job_in_an_object_store_restarts_from_its_keepers_memory(tmp_path, bucket):
    settings = [*BASE, f"run.dir={bucket.url}/run", "run.device=cpu", "layout.tp=2", "train.steps=10"]
    assert "keep-memory" not in slurm(*settings, "--nodes=2").stdout
    (tmp_path / "killing.py").write_text(KILLING)
    settings += ["checkpoint.memory=true", "checkpoint.every=99", "run.callbacks=killing:Kill"]
    script = slurm(*settings, "--nodes=2", "--max-restarts=2").stdout
    with submit(tmp_path, script, TWO_STEPS_SRUN, FREE_PORT=str(free_port())) as job:
        job.finish(timeout_s=280)
    lines = map(json.loads, bucket.get("run/events.jsonl").splitlines())
    assert [line["tier"] for line in lines if line["kind"] == "restart"] == ["memory"] * 3
    assert (requeues(tmp_path), bucket.names("run/model/config.json")) == (0, ["run/model/config.json"])
