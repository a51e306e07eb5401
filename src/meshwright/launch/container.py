"""The container that a batch job's ranks run in: the words that start it, and which of the host's files it sees."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from meshwright.config.files import absolute
from meshwright.errors import InputError
from meshwright.notices import tell
from meshwright.storage.files import Place

_RUNTIMES = ("pyxis", "apptainer", "singularity")


class Mount(NamedTuple):
    host: Path
    inside: Path
    flags: str = ""

    def __str__(self) -> str:
        return f"{self.host}:{self.inside}" + (f":{self.flags}" if self.flags else "")


@dataclass(frozen=True)
class Container:
    image: str
    runtime: str
    mounts: tuple[Mount, ...]

    def on_host(self, path: str) -> str | None:
        """The host's name for a path in the container. None if no mount holds it."""
        inside = Path(os.path.normpath(absolute(path)))
        mount = _holder(self.mounts, inside)
        return str(mount.host / inside.relative_to(mount.inside)) if mount else None

    def srun_words(self, has_gpus: bool) -> list[str]:
        """What goes between srun's options and the Python."""
        mounts, folder = ",".join(map(str, self.mounts)), Path.cwd()
        if self.runtime == "pyxis":
            return [f"--container-image={self.image}", f"--container-mounts={mounts}", f"--container-workdir={folder}"]
        return [self.runtime, "exec", *["--nv"] * has_gpus, f"--bind={mounts}", f"--pwd={folder}", self.image]


def describe_container(
    image: str | None, runtime: str | None, mount_lists: Sequence[str], run_dir: Place, files: Sequence[str]
) -> Container | None:
    """The current folder, the run's and that of the settings in `files` are mounted too, where no mount holds them."""
    if image is None:
        if runtime or mount_lists:
            raise InputError("--container-runtime and --container-mounts have no effect without --container-image.")
        return None
    if runtime not in (None, *_RUNTIMES):
        raise InputError(f"--container-runtime {runtime}: give one of {', '.join(_RUNTIMES)}.")
    on_disk = [Path(os.path.normpath(run_dir))] if isinstance(run_dir, Path) else []
    mounts = [_read_mount(text) for listed in mount_lists for text in listed.split(",")]
    for folder in (Path.cwd(), *(Path(os.path.normpath(absolute(file))).parent for file in files)):
        # These are named as the host has them, and run.dir is named as the ranks see it.
        holder = _holder(mounts, folder)
        if holder and holder.host != holder.inside == folder:
            raise InputError(f"The mount {holder} hides {folder}, which the job needs. Mount it elsewhere.")
        if not holder or holder.host != holder.inside:
            mounts.append(Mount(folder, folder))
    mounts += [Mount(folder, folder) for folder in on_disk if not _holder(mounts, folder)]
    if odd := next((path for mount in mounts for path in mount[:2] if {*str(path)} & {*",:\n"}), None):
        raise InputError(f"{str(odd)!r} cannot be mounted: it has a comma, a colon or a line break. Mount a parent.")
    if on_disk and (holder := _holder(mounts, on_disk[0])) and "ro" in holder.flags.split("+"):
        raise InputError(f"run.dir={on_disk[0]} is under the read-only mount {holder}. Choose another run.dir.")
    is_sif = image.endswith(".sif")
    if is_sif and runtime == "pyxis":
        raise InputError(f"Pyxis does not run {image}. Give a .sqsh file, or leave --container-runtime out.")
    return Container(_find_image(image), runtime or ("apptainer" if is_sif else "pyxis"), tuple(mounts))


def _holder(mounts: Sequence[Mount], inside: Path) -> Mount | None:
    """A mount hides those above it."""
    holders = [mount for mount in mounts if inside.is_relative_to(mount.inside)]
    return max(holders, key=lambda mount: len(mount.inside.parts), default=None)


def _read_mount(text: str) -> Mount:
    host, inside, flags = [*text.split(":", 2), "", ""][:3]
    if not host or (inside and not inside.startswith("/")):
        raise InputError(
            f"--container-mounts {text!r}: write HOST, HOST:INSIDE or HOST:INSIDE:ro, with INSIDE an absolute path."
        )
    return Mount(_find("--container-mounts", host), Path(inside or absolute(host)), flags)


def _find_image(image: str) -> str:
    """Pyxis takes a bare file name for that of an image in a registry."""
    if not image or image.startswith("-"):
        raise InputError(f"--container-image {image!r}: give a file, or the name of an image in a registry.")
    is_file = image.startswith(("/", "./", "../", "~")) or (image.endswith((".sif", ".sqsh")) and "://" not in image)
    return str(_find("--container-image", image)) if is_file else image


def _find(option: str, name: str) -> Path:
    path = Path(absolute(name))
    if not os.path.exists(path):  # noqa: PTH110
        tell(f"warning: {option}: {path} cannot be found from here. The job fails unless its nodes have it.")
    return path
