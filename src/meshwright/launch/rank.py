"""The life of one rank, whoever started it."""

import torch.distributed as dist

from meshwright.comm.mesh import join_world, leave_world
from meshwright.kernels.device import claim_device
from meshwright.launch.seat import Seat
from meshwright.trainer.job import Job
from meshwright.trainer.loop import run_steps


def run_rank(job: Job, seat: Seat, store: dist.Store) -> None:
    device = claim_device(job.device_type, seat.local_rank, seat.local_ranks)
    join_world(dist.PrefixStore("world", store), seat.rank, seat.world_size, device)
    run_steps(job, device, seat.local_ranks)
    leave_world()
