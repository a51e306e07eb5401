"""The batch script of a run under Slurm.

It starts a task for each rank, and no torchrun: that would give the ranks only 30 s to save, and hide their status.
"""

import math
import os
import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from meshwright.config.units import format_duration, parse_duration
from meshwright.errors import InputError

_USUAL_NOTICE_S = 300
_SLURM_LOOKS_EVERY_S = 30
"""So its signal comes up to this much early."""
_LONGEST_NOTICE_S = 2**16 - 1
_LONGEST_LIMIT_S = 3650 * 86_400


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


def batch_script(words: Sequence[str], run_dir: Path, allocation: Allocation, max_restarts: int) -> str:
    """`words` are the arguments of `meshwright train`."""
    if not any(word.partition("=")[0].strip() == "run.dir" for word in words):
        # The script reads the run's events, so a later edit of the settings file must not move them.
        words = [*words, f"run.dir={run_dir}/"]
    environment = Environment(
        loader=PackageLoader("meshwright.launch", ""),
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    return environment.get_template("sbatch.sh.jinja").render(
        options=_options(allocation, re.sub(r"[^\w.-]", "_", run_dir.name)[:40]),
        folder=_for_bash(str(Path.cwd())),
        run_dir=_for_bash(str(run_dir)),
        command=" ".join(map(_for_bash, [sys.executable, "-m", "meshwright", "train", *words])),
        max_restarts=max_restarts,
    )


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
    return value if re.fullmatch(r"[\w.,/-]+", value) else '"' + value.replace('"', '\\"') + '"'


def _for_bash(word: str) -> str:
    """On one line, whatever it holds: sbatch refuses a script that has a Windows line break in it."""
    if word.isprintable():
        return shlex.quote(word)
    escaped = (chr(byte) if 32 <= byte < 127 and byte not in b"'\\" else f"\\x{byte:02x}" for byte in os.fsencode(word))
    return f"$'{''.join(escaped)}'"
