"""A profiler trace of a step, in the format that Perfetto opens."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from meshwright.comm.mesh import Mesh
from meshwright.runlog.folder import RunFolder


@contextmanager
def traced(mesh: Mesh, folder: RunFolder, step: int) -> Iterator[None]:
    """One rank of each pipeline stage records. The other ranks do the same work."""
    if mesh.tp.index or mesh.data.index:
        yield
        return
    with torch.profiler.profile() as profile:
        yield
    path = folder.path / "traces" / f"step-{step}-rank-{mesh.rank}.json"
    path.parent.mkdir(exist_ok=True)
    profile.export_chrome_trace(str(path))
    if mesh.rank == 0:
        folder.log_event("trace", "info", f"The trace of step {step} is in {path}. Open it in Perfetto.")
