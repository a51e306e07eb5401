from pathlib import Path
from typing import Annotated

import typer

from meshwright.errors import InputError
from meshwright.notices import tell


def cluster(
    base: Annotated[str, typer.Argument(help="A preset, such as dgx-h100, or a cluster file.")],
    topo: Annotated[Path | None, typer.Option(help="The output of `nvidia-smi topo -m` on one node.")] = None,
    nccl_tests: Annotated[list[Path] | None, typer.Option(help="The output of nccl-tests. May be repeated.")] = None,
    slurm_topology: Annotated[
        Path | None, typer.Option(help="Slurm's topology.conf, or the output of `scontrol show topology`.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="A new file to write. By default, standard output.")] = None,
) -> None:
    """Write a cluster file from a preset and from files that you already have."""
    from meshwright.cluster.file import cluster_to_toml
    from meshwright.cluster.importers.build import build_cluster

    built, notes = build_cluster(base, topo, slurm_topology, nccl_tests or [])
    text = cluster_to_toml(built)
    if out is None:
        # TOML is UTF-8 whatever the locale.
        typer.echo(text.encode(), nl=False)
    else:
        _write_new(out, text)
        notes.append(f"Wrote {out}")
    tell("\n".join(notes))


def _write_new(path: Path, text: str) -> None:
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise InputError(f"{path} already exists. Remove it, or give --out another name.") from None
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error
