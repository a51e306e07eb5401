"""Why the best layout is the best, in sentences."""

import math
from collections.abc import Sequence
from dataclasses import replace

from meshwright.config.units import format_bytes, format_duration
from meshwright.planner.request import Request
from meshwright.planner.search import Priced, price
from meshwright.planner.timing import Timing
from meshwright.planner.warnings import settings_between
from meshwright.spec.layout import divisors
from meshwright.spec.workload import busiest_load

_WORTH_TRYING = 1.01
PART_NAMES = {
    "compute": "compute",
    "recompute": "recomputation",
    "tp": "tensor traffic",
    "cp": "context traffic",
    "pp": "pipeline traffic",
    "dp": "data traffic",
    "ep": "expert traffic",
    "bubble": "pipeline bubble",
    "optimizer": "optimizer",
}


def time_parts(timing: Timing) -> dict[str, float]:
    """They add up to the step."""
    parts = {"compute": timing.compute_s, "recompute": timing.recompute_s, **timing.exposed_s}
    return parts | {"bubble": timing.bubble_s, "optimizer": timing.optimizer_s}


def advice(request: Request, found: Sequence[Priced]) -> list[str]:
    best = found[0]
    notes = [_why_it_lost(best, found[1]) if len(found) > 1 else None, _one_more_stage(request, best)]
    notes += [_on_recomputation(request, best), _on_chunks(request, best), _on_imbalance(request, best)]
    return [note for note in notes if note] + [note for _, note in request.workload.model.notes(best.layout)]


def _why_it_lost(best: Priced, second: Priced) -> str:
    ours, theirs = time_parts(best.timing), time_parts(second.timing)
    extra_s = {part: theirs[part] - ours[part] for part in ours}
    lost, gained = max(extra_s, key=lambda part: extra_s[part]), min(extra_s, key=lambda part: extra_s[part])
    note = f"The runner-up ({settings_between(best.layout, second.layout).replace('layout.', '')})"
    if extra_s[lost] <= 0:
        return f"{note} is just as fast."
    note += f" is {second.step_time_s / best.step_time_s - 1:.1%} slower: "
    note += f"{format_duration(extra_s[lost])} more of {PART_NAMES[lost]}"
    if extra_s[gained] < 0:
        note += f" for {format_duration(-extra_s[gained])} less of {PART_NAMES[gained]}"
    return f"{note}."


def _one_more_stage(request: Request, best: Priced) -> str | None:
    """On the same devices where dp can give them up, and else on more."""
    layout, workload = best.layout, request.workload
    ranks, layers = layout.pp * layout.dp, workload.model.layers
    batch = request.batch_unit or workload.global_batch
    deeper = [pp for pp in divisors(ranks) if layout.pp < pp <= layers]
    pp = next((pp for pp in deeper if batch % (ranks // pp * layout.micro_batch) == 0), None)
    other = replace(layout, pp=pp, dp=ranks // pp) if pp else replace(layout, pp=layout.pp + 1)
    other = replace(other, ep=math.gcd(other.ep, other.stage_ranks))
    if other.pp > layers or workload.traits.cuda_graphs or workload.model.refusal(other):
        return None
    virtual_stages = min(other.virtual_stages, (layers + 2) // other.pp)
    schedule = "1f1b" if virtual_stages == 1 and other.schedule == "interleaved" else other.schedule
    group = other.zero_group and math.gcd(other.zero_group, other.dp * other.cp)
    then = price(request, replace(other, virtual_stages=virtual_stages, schedule=schedule, zero_group=group))
    counts = [each.accumulation(workload.global_batch) for each in (layout, other)]
    return (
        f"A deeper pipeline (pp={other.pp} dp={other.dp}, on {other.devices:,} devices) would take memory from "
        f"{format_bytes(best.memory.total_bytes)} to {format_bytes(then.memory.total_bytes)}, micro-batches from "
        f"{counts[0]} to {counts[1]}, and the bubble from {best.timing.bubble_fraction:.1%} to "
        f"{then.timing.bubble_fraction:.1%}."
    )


def _on_recomputation(request: Request, best: Priced) -> str | None:
    if best.layout.recompute != "none" or not best.fits:
        return None
    now, full = price(request, best.layout), price(request, replace(best.layout, recompute="full"))
    return (
        "Recomputation buys nothing here: fused attention already stores no scores, and the rest fits. In full it "
        f"would free {format_bytes(max(0, now.memory.total_bytes - full.memory.total_bytes))} for "
        f"{full.step_time_s / now.step_time_s - 1:.0%} more time."
    )


def _on_imbalance(request: Request, best: Priced) -> str | None:
    if not (experts := request.workload.model.experts) or best.layout.ep == 1:
        return None
    load, timing = busiest_load(request.workload, experts.total, best.layout.ep), best.timing
    return (
        f"The busiest rank of an expert group is taken to get {load:.2f} times the mean of the tokens. Waiting for it "
        f"is {format_duration(timing.imbalance_s)} of the {format_duration(timing.exposed_s['ep'])} of expert traffic."
    )


def _on_chunks(request: Request, best: Priced) -> str | None:
    if (
        best.layout.tp == 1
        or best.layout.tp_chunks > 1
        or request.workload.model.refusal(replace(best.layout, tp_chunks=2))
    ):
        return None
    now, *others = (price(request, replace(best.layout, tp_chunks=chunks)) for chunks in (1, 2, 4, 8))
    chunked = min(others, key=lambda priced: priced.step_time_s)
    if now.step_time_s < _WORTH_TRYING * chunked.step_time_s:
        return None
    return (
        f"layout.tp_chunks={chunked.layout.tp_chunks} would run tensor traffic behind its matrix products, and is "
        f"predicted to be {now.step_time_s / chunked.step_time_s - 1:.0%} faster. Try it with `meshwright check`."
    )
