"""The one exchange after each step, an all-gather of each rank's report. It is where the host waits for the device."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from meshwright.comm.mesh import Mesh
from meshwright.ops.device import to_device
from meshwright.watch.timings import Timings


class StepReport(NamedTuple):
    digest: int
    """Of this rank's rows of the batch."""
    peak_memory_bytes: int
    wants_stop: int
    wants_save: int
    is_saving: int
    attended_pairs: int
    lacks_next_batch: int
    wants_memory_save: int = 0
    is_saving_to_memory: int = 0


class StepReports(NamedTuple):
    combined: StepReport
    """The whole batch's digest, and the largest of each other field."""
    timings: NDArray[np.float64]
    """Of the step before, with a row for each rank."""
    checksums: NDArray[np.int64]
    """Of replicas, with a row for each rank."""
    attended_pairs: NDArray[np.int64]
    """Of each rank, in this step."""
    peak_memory_bytes: NDArray[np.int64]


def gather_step_reports(mesh: Mesh, own: StepReport, timings: Timings, checksums: torch.Tensor) -> StepReports:
    speaks_for_data = mesh.tp.index == mesh.cp.index == mesh.pp.index == 0
    signed_digest = ((own.digest + 2**63) % 2**64 - 2**63) * speaks_for_data
    numbers = [*own._replace(digest=signed_digest), *(round(seconds * 1e9) for seconds in timings)]
    row = torch.cat([to_device(torch.tensor(numbers, dtype=torch.int64), mesh.device), checksums])
    table = mesh.world.all_gather(row[None], "step reports").wait().cpu().numpy()
    reports, nanoseconds, all_checksums = np.split(table, [len(own), len(numbers)], axis=1)
    combined = StepReport(*reports.max(axis=0).tolist())._replace(digest=int(reports[:, 0].view("uint64").sum()))
    by_rank = dict(zip(StepReport._fields, reports.T, strict=True))
    return StepReports(
        combined, nanoseconds / 1e9, all_checksums, by_rank["attended_pairs"], by_rank["peak_memory_bytes"]
    )
