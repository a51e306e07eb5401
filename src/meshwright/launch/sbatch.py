"""The batch script of a run under Slurm.

It starts a task for each rank, and no torchrun: that would give the ranks only 30 s to save, and hide their status.
"""

import math
import os
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from meshwright.config.files import absolute
from meshwright.config.units import format_duration, parse_duration
from meshwright.errors import InputError
from meshwright.launch.container import Container
from meshwright.launch.slurm_options import Option
from meshwright.notices import tell
from meshwright.storage.files import Place

_USUAL_NOTICE_S = 300
_SLURM_LOOKS_EVERY_S = 30
"""So its signal comes up to this much early."""
_LONGEST_NOTICE_S = 2**16 - 1
_LONGEST_LIMIT_S = 3650 * 86_400
# Slurm refuses a job that asks for memory, or for GPUs, in two ways.
_STANDS_FOR = {
    **dict.fromkeys(("--mem-per-cpu", "--mem-per-gpu"), "--mem"),
    **dict.fromkeys(("--gpus", "-G", "--gpus-per-node", "--gpus-per-task", "--gpus-per-socket"), "--gres"),
    **dict.fromkeys(("--oversubscribe", "-s"), "--exclusive"),
    "-J": "--job-name",
}


@dataclass(frozen=True)
class Allocation:
    """What to ask Slurm for. Times are as the user wrote them, and None leaves the choice to the site."""

    nodes: int
    ranks_per_node: int
    has_gpus: bool
    cpus_per_rank: int | None
    time: str | None
    notice: str | None
    partition: str | None
    account: str | None
    log: Path | None
    more: Sequence[Option]
    """The user's own, which replace the usual ones of their kind."""


@dataclass(frozen=True)
class Step:
    """How srun starts a rank."""

    options: Sequence[Option]
    container: Container | None
    python: str | None


def batch_script(
    words: Sequence[str], run_dir: Place, allocation: Allocation, step: Step, max_restarts: int, keeps_memory: bool
) -> str:
    """`words` are the arguments of `meshwright train`, and `run_dir` is as the ranks see it."""
    if not any(word.partition("=")[0].strip() == "run.dir" for word in words):
        # The script reads the run's events, so a later edit of the settings file must not move them.
        words = [*words, f"run.dir={run_dir}/"]
    environment = Environment(
        loader=PackageLoader("meshwright.launch", ""),
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    container, is_url, program = step.container, not isinstance(run_dir, Path), [_python(step), "-m", "meshwright"]
    srun = [*map(str, step.options), *(container.srun_words(allocation.has_gpus) if container else ())]
    return environment.get_template("sbatch.sh.jinja").render(
        options=_with_more(_options(allocation, re.sub(r"[^\w.-]", "_", run_dir.name)[:40]), allocation.more),
        folder=_for_bash(str(Path.cwd())),
        run_dir=_for_bash((container and not is_url and container.on_host(str(run_dir))) or str(run_dir)),
        has_container=container is not None,
        srun=" ".join(map(_for_bash, srun)),
        command=" ".join(map(_for_bash, [*program, "train", *words])),
        program=" ".join(map(_for_bash, program)),
        max_restarts=max_restarts,
        is_url=is_url,
        keeps_memory=keeps_memory,
    )


def _python(step: Step) -> str:
    if step.python is None:
        return "python3" if step.container else sys.executable
    if not step.python or step.python.startswith("-"):
        raise InputError(f"--python {step.python!r}: give the path or the name of one program.")
    if step.container:
        return step.python
    python = absolute(step.python) if "/" in step.python else step.python
    if not shutil.which(python):
        tell(f"warning: --python: {python} is no program here. The job fails unless its nodes have it.")
    return python


def _with_more(usual: dict[str, object], more: Sequence[Option]) -> list[Option]:
    options = [Option(f"--{name}", None if value is None else str(value)) for name, value in usual.items()]
    # A --gres for something else, such as a local disk, must not take the GPUs away.
    others = [option for option in more if option.name == "--gres" and "gpu" not in (option.value or "")]
    if others and "gres" in usual and not any(_STANDS_FOR.get(name) == "--gres" for name, _ in more):
        more = [Option(each.name, f"{usual['gres']},{each.value}") if each in others else each for each in more]
    replaced = {_STANDS_FOR.get(name, name) for name, _ in more}
    quoted = [Option(name, value and _for_sbatch(f"sbatch {name}", value)) for name, value in more]
    return [*(option for option in options if option.name not in replaced), *quoted]


def _options(allocation: Allocation, name: str) -> dict[str, object]:
    options: dict[str, object] = {"job-name": name, "nodes": allocation.nodes}
    options["ntasks-per-node"] = allocation.ranks_per_node
    if allocation.has_gpus:
        # With --gpus-per-task a rank would not see its neighbours' GPUs, and NCCL could not use NVLink.
        options["gres"] = f"gpu:{allocation.ranks_per_node}"
    # Left to itself, Slurm gives a task one core.
    options |= (
        {"cpus-per-task": allocation.cpus_per_rank} if allocation.cpus_per_rank else {"exclusive": None, "mem": 0}
    )
    for option, value in (("partition", allocation.partition), ("account", allocation.account)):
        if value is not None:
            options[option] = _for_sbatch(option, value)
    limit_s = None if allocation.time is None else _limit_s(allocation.time)
    if limit_s:
        options["time"] = f"{limit_s // 86_400}-{limit_s // 3600 % 24:02}:{limit_s // 60 % 60:02}:00"
    options |= {"signal": f"B:USR1@{_notice_s(allocation.notice, limit_s)}", "requeue": None, "open-mode": "append"}
    return options | {"output": _log_pattern(allocation.log, run_name=name)}


def _log_pattern(log: Path | None, run_name: str) -> str:
    """Not in the run's folder, which Slurm would not create."""
    if log is None:
        return f"{run_name}-%j.log"
    path = os.path.abspath(os.path.expanduser(log))  # noqa: PTH100, PTH111
    if os.path.isdir(path) or not os.path.isdir(os.path.dirname(path)):  # noqa: PTH112, PTH120
        raise InputError(f"--log {log} must be a file in a folder that exists, or Slurm fails the job without a word.")
    return _for_sbatch("log", path.replace("%", "%%"))


def _limit_s(text: str) -> int:
    """Slurm counts whole minutes."""
    seconds = _duration_s("time", text)
    if seconds > _LONGEST_LIMIT_S:
        raise InputError(f"--time {text} is over ten years. Leave it out for the site's limit.")
    return 60 * math.ceil(seconds / 60)


def _notice_s(text: str | None, limit_s: int | None) -> int:
    if text is None:
        return min(_USUAL_NOTICE_S, limit_s // 4) if limit_s else _USUAL_NOTICE_S
    seconds = math.ceil(_duration_s("notice", text))
    if seconds > _LONGEST_NOTICE_S:
        raise InputError(f"--notice {text} is more than Slurm's most, {format_duration(_LONGEST_NOTICE_S)}.")
    if limit_s and seconds + _SLURM_LOOKS_EVERY_S >= limit_s:
        raise InputError(f"--notice {text} leaves no time to train in a job of {format_duration(limit_s)}.")
    return seconds


def _duration_s(option: str, text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise InputError(f"--{option} {text}: {error}.") from None


def _for_sbatch(option: str, value: str) -> str:
    """sbatch reads its lines itself, and not as a shell would."""
    if not value or not value.isprintable() or "\\" in value:
        raise InputError(f"--{option} {value!r}: Slurm needs one line of text here, without a backslash.")
    return value if re.fullmatch(r"[\w.,/:=@-]+", value) else '"' + value.replace('"', '\\"') + '"'


def _for_bash(word: str) -> str:
    """On one line, whatever it holds: sbatch refuses a script that has a Windows line break in it."""
    if word.isprintable():
        return shlex.quote(word)
    escaped = (chr(byte) if 32 <= byte < 127 and byte not in b"'\\" else f"\\x{byte:02x}" for byte in os.fsencode(word))
    return f"$'{''.join(escaped)}'"
