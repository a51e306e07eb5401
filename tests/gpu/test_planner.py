"""The predicted peak against the CUDA allocator's, on one card."""

from dataclasses import replace

import pytest
import torch

from meshwright.planner.memory import peak_memory
from meshwright.spec.layout import Layout
from meshwright.spec.workload import Workload
from tests.support.memory_errors import preset
from tests.support.pool import RankPool
from tests.support.trace import build_trainer, run_step

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]


def _allocator_peak(device, workload, layout):
    mesh, trainer = build_trainer(workload, layout, device)
    run_step(workload, mesh, trainer)
    # The first step compiles, and the compiler times its kernels on copies of their arguments.
    torch.cuda.reset_peak_memory_stats(device)
    run_step(workload, mesh, trainer, step=2)
    return torch.cuda.max_memory_allocated(device)


@pytest.mark.parametrize("recompute", ["none", "selective", "full"])
def test_the_peak_is_within_5_percent_of_the_allocators(real_device, recompute):
    workload = Workload(replace(preset("llama3-1b"), layers=8), seq_len=8192, global_batch=4)
    layout, pool = Layout(micro_batch=2, recompute=recompute), RankPool(real_device, timeout_s=800)
    try:
        (measured,) = pool.run(1, _allocator_peak, workload, layout)
    finally:
        pool.close()
    assert peak_memory(workload, layout, real_device).total_bytes == pytest.approx(measured, rel=0.05)
