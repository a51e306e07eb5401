"""Options that a user adds for sbatch and srun, checked against those on which the batch script relies."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from meshwright.errors import InputError

_OPTION = re.compile(r"(?s)(--[a-zA-Z][\w-]*)(?:(?:=| +)(.*))?|(-[a-zA-Z]) *(.+)?")
_ANOTHER_OPTION = re.compile(r"\s--?[a-zA-Z]")
# By the option of `meshwright slurm` that sets them. The job is checked and the script is written for its value.
_SET_BY = {
    "--nodes": ("--nodes", "-N"),
    "--nproc": ("--ntasks", "-n", "--ntasks-per-node", "--tasks-per-node"),
    "--cpus-per-task": ("--cpus-per-task", "-c"),
    "--time": ("--time", "-t"),
    "--notice": ("--signal",),
    "--partition": ("--partition", "-p"),
    "--account": ("--account", "-A"),
    "--container-image": ("--container-image",),
    "--container-mounts": ("--container-mounts",),
}
_NEEDED = {
    "--no-requeue": "the job requeues itself at its time limit",
    "--container-workdir": "the job runs in the current folder",
    "--chdir": "the job runs in the current folder",
    "-D": "the job runs in the current folder",
}


class Option(NamedTuple):
    name: str
    """With its dashes."""
    value: str | None = None

    def __str__(self) -> str:
        return self.name if self.value is None else f"{self.name}{'=' * self.name.startswith('--')}{self.value}"


def read_options(program: str, texts: Sequence[str]) -> list[Option]:
    """Each text is one option, as `--name=value`, `--name value`, `-x value` or a bare flag."""
    return [_read_option(program, text) for text in texts]


def _read_option(program: str, text: str) -> Option:
    match = _OPTION.fullmatch(text.strip(" "))
    if not match or _ANOTHER_OPTION.search(match[0]):
        raise InputError(
            f"--{program} {text!r} is not one option. Give each its own --{program}, as in --{program}=--comment=trial."
        )
    name, value = option = Option(match[1] or match[3], match[2] or match[4])
    set_by = _SET_BY | ({"--log": ("--output", "-o")} if program == "sbatch" else {})
    if own := next((own for own, names in set_by.items() if name in names), None):
        raise InputError(f"--{program} {text!r}: `meshwright slurm` sets that itself. Give it {own} instead.")
    if name in _NEEDED:
        raise InputError(f"--{program} {text!r}: {_NEEDED[name]}. Leave that option out.")
    if (program, name) == ("srun", "--export") and "ALL" not in (value or "").upper().split(","):
        raise InputError(f"--srun {text!r} would keep MASTER_ADDR from the ranks. Write --export=ALL,NAME=VALUE.")
    return option
