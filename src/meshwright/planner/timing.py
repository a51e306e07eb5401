"""How long a step takes, and where the time goes."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from meshwright.cluster.hardware import Cluster
from meshwright.config.settings import Recompute
from meshwright.planner.bubble import Blocks, Stages, simulated_span_s, span_s, stages_of
from meshwright.planner.compute import Work, host_s, optimizer_s, slowest_device, work
from meshwright.planner.exposure import FREE, Cost, block_parameters, context_cost, data_s, pipeline_s, tensor_cost
from meshwright.planner.links import Route, best_route, route, zero_routes
from meshwright.spec.layout import Layout
from meshwright.spec.workload import Workload


@dataclass(frozen=True)
class Timing:
    """A step on the busiest pipeline rank."""

    compute_s: float
    """Without recomputation, and with any time in which the device waits for its host."""
    recompute_s: float
    exposed_s: dict[str, float]
    """By axis: the traffic that nothing hides. All of ZeRO's counts as dp's."""
    bubble_s: float
    optimizer_s: float

    @property
    def step_time_s(self) -> float:
        return self.compute_s + self.recompute_s + sum(self.exposed_s.values()) + self.bubble_s + self.optimizer_s

    @property
    def bubble_fraction(self) -> float:
        """The idle share of the time from the first pass to the last, had pp's and dp's traffic been free."""
        busy_s = self.compute_s + self.recompute_s + self.exposed_s["tp"] + self.exposed_s["cp"]
        return self.bubble_s / (busy_s + self.bubble_s)


class BlockPrices(NamedTuple):
    """What does not depend on the schedule or on the ZeRO stage."""

    compute: Cost
    recompute_s: float
    tensor: Cost
    context: Cost
    busy: Cost
    """The four together."""
    postponed_s: float
    """Of a layer's backward pass: what the schedule leaves to a pass of its own."""
    parameters: Blocks
    pipeline: Route


def step_time(workload: Workload, layout: Layout, cluster: Cluster, *, from_table: bool = False) -> Timing:
    """`from_table` takes the bubble from a simulation of every pass, which is slower than the closed form."""
    prices = block_prices(workload, layout, cluster)
    stages = stages_of(workload, layout.pp, layout.virtual_stages)
    micro_batches, busy = layout.accumulation(workload.global_batch), prices.busy
    own = max((rank.own for rank in stages.ranks), key=busy.of)
    busy_s = micro_batches * busy.of(own)
    bubble_s = 0.0
    if layout.pp > 1:
        span = simulated_span_s if from_table else span_s
        bubble_s = max(0.0, span(stages, layout, micro_batches, *busy, prices.postponed_s) - busy_s)
        if workload.traits.splits_backward:
            bubble_s /= 3  # Of a forward pass and the two halves of a backward pass, one half cancels the other.

    links = _zero_routes(cluster, (layout.tp, layout.cp, layout.pp, layout.dp), layout.order, layout.zero_shards)
    each_s, once_s = data_s(workload, layout, *links, stages, busy, prices.parameters)
    exposed = {
        "tp": micro_batches * prices.tensor.of(own),
        "cp": micro_batches * prices.context.of(own),
        "pp": pipeline_s(workload, layout, prices.pipeline, busy.of(own) / layout.virtual_stages)
        + _tied_sum_s(workload, layout, prices),
        # A wait in every pass also lengthens the filling and the draining.
        "dp": micro_batches * each_s * (1 + bubble_s / busy_s) + once_s,
    }
    return Timing(
        micro_batches * prices.compute.of(own),
        micro_batches * own.layer * prices.recompute_s,
        exposed,
        bubble_s,
        _update_s(workload, layout, cluster, stages, prices.parameters),
    )


def compute_floor_s(workload: Workload, layout: Layout, cluster: Cluster) -> float:
    """No ZeRO stage, recomputation, schedule or order makes these degrees and this micro-batch faster than this."""
    plain = replace(layout, recompute="none", schedule="1f1b")
    done = _work(workload, layout, cluster)
    tensor = tensor_cost(workload, plain, done, best_route(cluster, layout.tp))
    whole = Blocks(workload.model.layers, 1, 1)
    traffic_s = tensor.forward.layer + tensor.backward.layer
    total_s = _compute_cost(workload, plain, cluster, done, traffic_s).of(whole) + tensor.of(whole)
    # The busiest rank has at least the mean of the work, and one micro-batch must pass through all of it.
    # Postponed weight gradients are off that path, and are under half of the work.
    return total_s * max(0.5 if layout.pp > 1 else 1, layout.accumulation(workload.global_batch) / layout.pp)


def block_prices(workload: Workload, layout: Layout, cluster: Cluster) -> BlockPrices:
    degrees, splits = (layout.tp, layout.cp, layout.pp, layout.dp, layout.micro_batch), layout.schedule == "zero-bubble"
    tensor = layout.sequence_parallel, layout.tp_chunks
    return _block_prices(workload, cluster, degrees, *tensor, layout.recompute, layout.order, splits)


@lru_cache(maxsize=4096)
def _block_prices(
    workload: Workload,
    cluster: Cluster,
    degrees: tuple[int, int, int, int, int],
    sequence_parallel: bool,
    tp_chunks: int,
    recompute: Recompute,
    order: tuple[str, ...],
    splits: bool,
) -> BlockPrices:
    layout = Layout(
        *degrees, 0, sequence_parallel, recompute, "zero-bubble" if splits else "1f1b", 1, order, None, tp_chunks
    )
    done = _work(workload, layout, cluster)
    tp_route, cp_route, pp_route = _routes(cluster, degrees[:4], order)
    tensor = tensor_cost(workload, layout, done, tp_route)
    context = context_cost(workload, layout, done, cp_route)
    recompute_s = {"none": 0.0, "selective": done.selective_s, "full": done.full_s}[recompute]
    recompute_s *= slowest_device(cluster.device, layout)
    extra = tensor.plus(context).plus(Cost(FREE.forward, Blocks(recompute_s, 0, 0)))
    compute = _compute_cost(workload, layout, cluster, done, extra.forward.layer + extra.backward.layer)
    parameters = block_parameters(workload, layout.tp)
    postponed_s = splits * sum(product.weight_grad_s for product in done.products)
    return BlockPrices(compute, recompute_s, tensor, context, compute.plus(extra), postponed_s, parameters, pp_route)


def _work(workload: Workload, layout: Layout, cluster: Cluster) -> Work:
    return work(
        workload, cluster.device, layout.tp, layout.cp, layout.micro_batch, layout.sequence_parallel, layout.tp_chunks
    )


@lru_cache(maxsize=4096)
def _routes(cluster: Cluster, degrees: tuple[int, int, int, int], order: tuple[str, ...]) -> tuple[Route, ...]:
    layout = Layout(*degrees, order=order)
    return tuple(route(cluster, layout, axes) for axes in (["tp"], ["cp"], ["pp"]))


@lru_cache(maxsize=4096)
def _zero_routes(
    cluster: Cluster, degrees: tuple[int, int, int, int], order: tuple[str, ...], shards: int
) -> tuple[Route, Route]:
    return zero_routes(cluster, Layout(*degrees, order=order, zero_group=shards))


def _compute_cost(workload: Workload, layout: Layout, cluster: Cluster, done: Work, extra_s: float) -> Cost:
    """With any wait for the host, which gains `extra_s` in each layer from traffic and recomputation."""
    slowest = slowest_device(cluster.device, layout)
    launches_s, layer_s = host_s(workload, layout), sum(done.layer)
    # A GPU works while the host launches. A CPU is its own host.
    layer = 1 + launches_s / layer_s if cluster.device.type == "cpu" else max(slowest, (launches_s - extra_s) / layer_s)
    forward, backward = (
        Blocks(layer * done.layer[way], slowest * done.embedding[way], slowest * done.output[way]) for way in (0, 1)
    )
    return Cost(forward, backward)


def _tied_sum_s(workload: Workload, layout: Layout, prices: BlockPrices) -> float:
    """The first and the last rank exchange their parts of a tied embedding's gradient."""
    if not workload.model.tied:
        return 0.0
    return prices.pipeline.hop_s(4 * prices.parameters.embedding / (layout.dp * layout.cp))


def _update_s(workload: Workload, layout: Layout, cluster: Cluster, stages: Stages, sizes: Blocks) -> float:
    most = max((rank.own for rank in stages.ranks), key=sizes.dot)
    parameters = most.dot(sizes) - (sizes.output if workload.model.tied and layout.pp == 1 else 0)
    owned = parameters / layout.zero_shards
    return optimizer_s(workload, cluster.device, parameters if layout.zero < 2 else owned, owned, int(sum(most)))
