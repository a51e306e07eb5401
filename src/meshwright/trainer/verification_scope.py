"""How much of a job `verify` can run on one device: all of it, or fewer layers and fewer sequences."""

from dataclasses import dataclass, replace

from meshwright.config.settings import Precision
from meshwright.config.units import format_bytes
from meshwright.errors import InputError
from meshwright.planner.memory import peak_memory
from meshwright.planner.request import Request
from meshwright.planner.search import usable_bytes
from meshwright.spec.layout import Layout
from meshwright.spec.model import ModelSpec
from meshwright.spec.workload import Workload

# One device does the work of all, and should be done in about a minute.
_MOST_TOKENS = {"cpu": 2**14, "cuda": 2**19}
_UNSPLIT = (Layout(zero=0), Layout(zero=0, recompute="full"))


@dataclass(frozen=True)
class Scope:
    model: ModelSpec
    global_batch: int
    unsplit: Layout
    cuts: list[str]
    """What was left out and why, for the user."""


def choose_scope(request: Request, layout: Layout) -> Scope:
    whole, cuts = request.workload, []
    if (steady := whole.model.without_own_dropout()) != whole.model:
        whole = replace(whole, model=steady)
        cuts.append("The model's own dropout is off: its masks are not the same on every layout.")
    batch = _affordable_batch(request, layout)
    if batch < whole.global_batch:
        cuts.append(f"Cut to the first {batch} of {whole.global_batch} sequences: one process would take too long.")
    for_stages, experts = max(layout.pp, layout.stages - 2), whole.model.experts
    fewest_layers = max(for_stages, experts.blocks[0] if experts else 0)
    for layers in range(whole.model.layers, fewest_layers - 1, -1):
        workload = replace(whole, model=whole.model.first_layers(layers), global_batch=batch)
        for unsplit in _UNSPLIT:
            if (needed := _needed_bytes(request, workload, layout, unsplit)) <= usable_bytes(request):
                if layers < whole.model.layers:
                    cuts.append(
                        f"Cut to the first {layers} of {whole.model.layers} layers: "
                        f"unsplit, more would not fit in {format_bytes(usable_bytes(request))}."
                    )
                return Scope(workload.model, batch, unsplit, cuts)
    shallower = "fewer pipeline stages, " * (1 < for_stages == fewest_layers) + "fewer experts, " * bool(experts)
    raise InputError(
        f"verify needs the unsplit model on one device. Cut to {fewest_layers} layer(s), the fewest that this layout "
        f"can run{' with any experts' * (fewest_layers > for_stages)}, it needs {format_bytes(needed)}, and a device "
        f"has room for {format_bytes(usable_bytes(request))}. "
        f"Use {shallower}a shorter data.seq_len, or a narrower model.source with the same layout."
    )


def unsplit_precisions(precision: Precision) -> list[Precision]:
    """A run in fp32 shows how much of each gradient is rounding in a narrower precision."""
    return ["fp32"] if precision == "fp32" else ["fp32", precision]


def _affordable_batch(request: Request, layout: Layout) -> int:
    """It keeps enough micro-batches to accumulate, and to bring a pipeline to its steady state."""
    per_round = layout.dp * layout.micro_batch
    rounds = _MOST_TOKENS[request.cluster.device.type] // (per_round * request.workload.seq_len)
    return min(request.workload.global_batch, per_round * max(rounds, 2 * layout.pp))


def _needed_bytes(request: Request, workload: Workload, layout: Layout, unsplit: Layout) -> int:
    """Of the earlier runs, only the gradients are still there while an unsplit one runs."""
    device_type = request.cluster.device.type
    kept, peak = peak_memory(workload, layout, device_type).gradients_bytes, 0
    for precision in unsplit_precisions(workload.precision):
        memory = peak_memory(replace(workload, precision=precision), unsplit, device_type)
        kept, peak = kept + memory.gradients_bytes, max(peak, kept + memory.total_bytes)
    return peak
