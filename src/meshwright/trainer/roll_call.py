"""The one exchange after each step in which every rank hears every other. It is where the host waits for the device."""

from typing import NamedTuple

import torch

from meshwright.comm.mesh import Mesh
from meshwright.kernels.device import to_device


class Answer(NamedTuple):
    digest: int
    """Of this rank's rows of the batch."""
    peak_memory_bytes: int
    wants_stop: int
    wants_save: int
    is_saving: int


def roll_call(mesh: Mesh, own: Answer) -> Answer:
    """The whole batch's digest, and the largest of each other field."""
    speaks_for_data = mesh.tp.index == mesh.cp.index == mesh.pp.index == 0
    signed_digest = ((own.digest + 2**63) % 2**64 - 2**63) * speaks_for_data
    row = to_device(torch.tensor([own._replace(digest=signed_digest)], dtype=torch.int64), mesh.device)
    table = mesh.world.all_gather(row, "roll call").wait().cpu().numpy()
    return Answer(*table.max(axis=0).tolist())._replace(digest=int(table[:, 0].view("uint64").sum()))
