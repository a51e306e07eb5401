"""Where the ranks sit, and which links each axis talks over, at a size that does not grow with the job."""

import math
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from meshwright.cluster.hardware import Tier
from meshwright.planner.advice import PART_NAMES
from meshwright.planner.result import AxisPlan, PlanResult
from meshwright.spec.layout import Layout

_MOST_NAMED_RANKS, _MOST_SQUARES, _MOST_DOTS = 64, 4096, 72


class Square(NamedTuple):
    column: int
    row: int
    pipeline_rank: int


class Domain(NamedTuple):
    """Ranks that the nearest tier joins: a node, as a rule."""

    ranks: range
    members: frozenset[int]


@dataclass(frozen=True)
class Group:
    """Rank 0's group along one axis."""

    axis: str
    name: str
    size: int
    domains: list[Domain | int]
    """Those that it touches. A number stands for so many that are not drawn."""
    link: Tier
    traffic: AxisPlan


@dataclass(frozen=True)
class RankMap:
    domain_size: int
    domains: list[range]
    """For a job so small that every rank can be named. Else empty, and the squares stand in."""
    squares: list[Square]
    ranks_per_square: int
    groups: list[Group]


def map_ranks(plan: PlanResult, layout: Layout) -> RankMap:
    devices = layout.devices
    size = min(plan.tiers[0].size or devices, devices)
    tiers = {tier.name: tier for tier in plan.tiers}
    groups = [
        _group(layout, axis, size, tiers[traffic.slowest_link], traffic)
        for axis, traffic in plan.layouts[0].axes.items()
        if traffic.slowest_link
    ]
    if devices <= _MOST_NAMED_RANKS:
        return RankMap(size, [_domain(layout, first, size) for first in range(0, devices, size)], [], 1, groups)
    unit = 1 if devices <= 1024 or size > _MOST_DOTS else size
    unit *= math.ceil(devices / unit / _MOST_SQUARES)
    firsts = range(0, devices, unit)
    columns = 64 if len(firsts) <= 1024 else 128
    squares = [Square(n % columns, n // columns, layout.coordinate(first, "pp")) for n, first in enumerate(firsts)]
    return RankMap(size, [], squares, unit, groups)


def _group(layout: Layout, axis: str, size: int, link: Tier, traffic: AxisPlan) -> Group:
    members = layout.groups_of(axis)[0]
    if len(members) == 1:
        # Only the experts have replicas.
        members = layout.data_groups(True)[0]
    domains: list[Domain | int] = [
        Domain(_domain(layout, index * size, size), frozenset(inside))
        for index, inside in groupby(members, lambda rank: rank // size)
    ]
    room = 5 if size <= 8 else 3
    if len(domains) > room:
        domains[room - 2 : -1] = [len(domains) - room + 1]
    return Group(axis, PART_NAMES[axis].removesuffix(" traffic"), len(members), domains, link, traffic)


def _domain(layout: Layout, first: int, size: int) -> range:
    return range(first, min(first + size, layout.devices))
