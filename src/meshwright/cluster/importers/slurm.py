"""Slurm's topology.conf or `scontrol show topology`, as a tree or as blocks: which switches are above each host."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise, product
from statistics import median_high

from meshwright.cluster.hardware import Cluster, node_size, split_at_network
from meshwright.cluster.importers.lines import numbered_lines
from meshwright.config.units import BANDWIDTH
from meshwright.errors import InputError

_BRACKETS = re.compile(r"\[([^\[\]]*)\]")
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")
_ITEM = re.compile(r"(?:[^,\[]|\[[^\[\]]*\]|\[)++")
_LITERAL = re.compile(r"[\w.:+-]*")
_LONGEST_NAME = 255


def expand_hostlist(expression: str, most: int) -> list[str]:
    """The names in order. They are counted before they are made, and more than `most` is a ValueError."""
    names: list[str] = []
    for item in _ITEM.finditer(expression):
        pieces = _BRACKETS.split(item[0])
        literals, brackets = pieces[::2], [_ranges(piece) for piece in pieces[1::2]]
        length = sum(map(len, literals)) + sum(max(width for _, width in ranges) for ranges in brackets)
        if length > _LONGEST_NAME or not all(map(_LITERAL.fullmatch, literals)):
            raise ValueError(f"{item[0][:60]!r} is not a name or a range of names, such as n[01-16,20]")
        if len(names) + math.prod(sum(len(numbers) for numbers, _ in ranges) for ranges in brackets) > most:
            raise ValueError(f"{item[0][:60]!r} makes too many names. Check its ranges")
        choices = [[f"{n:0{width}}" for numbers, width in ranges for n in numbers] for ranges in brackets]
        pattern = "{}".join(literals)
        names += [pattern.format(*choice) for choice in product(*choices)]
    return names


def _ranges(inside: str) -> list[tuple[range, int]]:
    """The numbers of each range, and the width that they are padded to."""
    ranges = []
    for part in inside.split(","):
        match = _RANGE.fullmatch(part)
        if not match or not (numbers := range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise ValueError(f"{part[:60]!r} is not a number or a rising range, such as 01-16")
        ranges.append((numbers, len(match[1])))
    return ranges


_MOST_NAMES, _MOST_LEVELS = 250_000, 12
_BLOCK_KEYS = ("nodes", "blockindex", "blocksize")
_KEYS_AFTER = {
    "switchname": ("nodes", "switches", "linkspeed", "level"),
    "blockname": _BLOCK_KEYS,
    "aggregatedblock": _BLOCK_KEYS,
    "blocksizes": (),
}
_FORMS = (
    "Only trees and blocks are read: SwitchName=NAME with Nodes=LIST or Switches=LIST, BlockName=NAME with "
    "Nodes=LIST, and BlockSizes=LIST"
)


@dataclass(frozen=True)
class Fabric:
    switches: Mapping[str, tuple[str, ...]]
    """By host: the switches or blocks above it, farthest first."""
    hosts_in_block: int | None
    """None for a tree."""
    notes: tuple[str, ...]


def parse_slurm_topology(text: str, origin: str) -> Fabric:
    if origin.endswith((".yaml", ".yml")):
        raise InputError(f"{origin}: topology.yaml is not read. Give the output of `scontrol show topology`.")
    members: dict[str, dict[str, list[str]]] = {"nodes": {}, "switches": {}}
    places: dict[str, str] = {}
    kinds, notes, budget = set[str](), list[str](), _MOST_NAMES
    block_sizes: list[int] = []
    # scontrol numbers the blocks, and gives a size on each line in place of BlockSizes.
    indices, shown_sizes = dict[str, int](), set[int]()
    for place, line in _statements(text, origin):
        try:
            kind, name, fields = _fields(line)
            kinds.add("tree" if kind == "switchname" else "block")
            if len(kinds) > 1:
                raise ValueError("switches and blocks are mixed. Keep the kind that TopologyPlugin names")
            if name in places or (kind == "blocksizes" and block_sizes):
                raise ValueError("an earlier line already defines this. Keep one of the two")
            if kind == "blocksizes":
                block_sizes = _block_sizes(name)
                continue
            if "blocksize" in fields:
                shown_sizes.add(_count(fields.pop("blocksize")))
            if kind == "aggregatedblock":
                continue
            if fields.pop("linkspeed", "1") != "1":
                notes.append("LinkSpeed is not used, because its unit is arbitrary")
            indices[name] = _count(fields.pop("blockindex", str(len(indices))))
            key, expression = _members_field(fields, is_switch=kind == "switchname")
            members[key][name], places[name] = expand_hostlist(expression, budget), place
            budget -= len(members[key][name])
        except ValueError as error:
            raise InputError(f"{place}: {error}.") from None

    leaves = members["nodes"]
    if not any(leaves.values()):
        raise InputError(f"{origin} names no host. {_FORMS}.")
    hosts_in_block = None
    if "block" in kinds:
        block_sizes = block_sizes or sorted(shown_sizes) or [min(len(hosts) for hosts in leaves.values() if hosts)]
        if not _are_nested(block_sizes):
            raise InputError(f"{origin}: each BlockSize must be a multiple of the smaller ones. Give one topology.")
        hosts_in_block, paths = block_sizes[0], _block_paths(indices, block_sizes)
    else:
        paths = _tree_paths(members["switches"], places, notes)
    switches = {host: paths[leaf] for host, leaf in _first_parents(leaves, "host", notes).items()}
    return Fabric(switches, hosts_in_block, tuple(dict.fromkeys(notes)))


def _statements(text: str, origin: str) -> Iterator[tuple[str, str]]:
    """Lines without their comments or the command that printed them, joined where one ends in a backslash."""
    start, pending = "", list[str]()
    for place, line in numbered_lines(text, origin):
        start, line = start if pending else place, line.partition("#")[0].strip()
        if line.endswith("\\"):
            pending.append(line[:-1])
        elif line and "scontrol show topo" not in line:
            yield start, "".join([*pending, line])
            pending = []
    if pending:
        raise InputError(f"{start}: the line ends in a backslash, and none follows. Give the whole file.")


def _fields(line: str) -> tuple[str, str, dict[str, str]]:
    """The line's first key, its value, and the other keys."""
    words = re.sub(r" ?= ?", "=", " ".join(line.split())).split()
    if words[0].lower() == "include":
        raise ValueError("Include is not followed. Put that file's lines in its place")
    fields: dict[str, str] = {}
    kind = words[0].partition("=")[0].lower()
    for word in words:
        key, equals, value = word.partition("=")
        known = kind in _KEYS_AFTER and key.lower() in (kind, *_KEYS_AFTER[kind])
        if not (known and equals and word.isprintable()) or key.lower() in fields:
            raise ValueError(f"{word[:60]!r} does not belong here. {_FORMS}")
        fields[key.lower()] = "" if value == "(null)" else value.strip('"')
    if not (name := fields.pop(kind)) or "=" in name:
        raise ValueError(f"{words[0][:60]!r} lacks its value. {_FORMS}")
    return kind, name, fields


def _members_field(fields: dict[str, str], is_switch: bool) -> tuple[str, str]:
    """The key that lists what lies directly below, and its hostlist."""
    if "level" in fields:
        # scontrol also lists the hosts below a switch of switches, and shows leaves that have no host at the moment.
        if _count(fields["level"]) == 0:
            return "nodes", fields.get("nodes", "")
        if not fields.get("switches"):
            raise ValueError("a switch above level 0 lacks its Switches. Give whole lines, with SLURM_TOPO_LEN unset")
        return "switches", fields["switches"]
    # Slurm allows an empty block, as room to grow.
    if is_switch and (len(fields) != 1 or not any(value.strip(",") for value in fields.values())):
        raise ValueError("a switch needs either Nodes=LIST or Switches=LIST")
    return next(iter(fields.items()), ("nodes", ""))


def _count(value: str) -> int:
    if not re.fullmatch(r"[0-9]{1,6}", value):
        raise ValueError(f"{value[:60]!r} is not a whole number. Give the lines as scontrol printed them")
    return int(value)


def _are_nested(sizes: list[int]) -> bool:
    return all(sizes) and len(sizes) <= _MOST_LEVELS and all(b > a and b % a == 0 for a, b in pairwise(sizes))


def _block_sizes(value: str) -> list[int]:
    sizes = [int(size) if re.fullmatch(r"[0-9]{1,6}", size) else 0 for size in value.split(",")]
    if not _are_nested(sizes):
        raise ValueError("BlockSizes must be counts of hosts, each a multiple of the one before, such as 18,36,72")
    return sizes


def _block_paths(indices: dict[str, int], sizes: list[int]) -> dict[str, tuple[str, ...]]:
    """A larger block is a run of consecutive blocks, and is named here after the first."""
    runs = [size // sizes[0] for size in reversed(sizes[1:])]
    firsts: dict[tuple[int, int], str] = {}
    return {
        block: (*(f"{firsts.setdefault((run, index // run), block)}+{run - 1}" for run in runs), block)
        for block, index in sorted(indices.items(), key=lambda item: item[1])
    }


def _tree_paths(children: dict[str, list[str]], places: dict[str, str], notes: list[str]) -> dict[str, tuple[str, ...]]:
    for switch, below in children.items():
        if missing := next((child for child in below if child not in places), None):
            raise InputError(f"{places[switch]}: no line defines the switch {missing}. Add SwitchName={missing}.")
    parents = _first_parents(children, "switch", notes)
    paths = {}
    for switch, place in places.items():
        path = [switch]
        while path[0] in parents:
            path.insert(0, parents[path[0]])
            if len(path) > _MOST_LEVELS:
                raise InputError(
                    f"{place}: the switches above {switch} form a loop, or more than {_MOST_LEVELS} levels. "
                    "Switches= must list only those below."
                )
        paths[switch] = tuple(path)
    return paths


def _first_parents(children: dict[str, list[str]], noun: str, notes: list[str]) -> dict[str, str]:
    """Fat trees and rails list a member under several switches. Any of them serves to tell near from far."""
    parents: dict[str, str] = {}
    shared = [
        (child, parent)
        for parent, below in children.items()
        for child in below
        if parents.setdefault(child, parent) != parent
    ]
    if shared:
        (child, parent), others = shared[0], len(dict(shared)) - 1
        notes.append(
            f"assumed: the {noun} {child} is under {parents[child]}, its first, though {parent} lists it too"
            + (f"; likewise for {others} more" if others else "")
        )
    return parents


def apply_fabric(cluster: Cluster, fabric: Fabric, gpus_per_node: int | None = None) -> tuple[Cluster, list[str]]:
    """`cluster` with a tier for each level of switches, and notes on what was read and what was assumed."""
    gpus = gpus_per_node or node_size(cluster)
    if gpus is None:
        raise InputError(f"{cluster.name} has one tier, so the size of a node is unknown. Add --topo FILE.")
    tiers, network = split_at_network(cluster)
    paths, devices = list(fabric.switches.values()), len(fabric.switches) * gpus
    groups = "block(s)" if fabric.hosts_in_block else "leaf switch(es)"
    notes = [
        f"{len(paths):,} host(s) under {len(set(paths)):,} {groups}",
        f"assumed: every host has {gpus} GPU(s), which makes {devices:,}",
        *fabric.notes,
    ]
    if not fabric.hosts_in_block and len({path[0] for path in paths}) > 1:
        notes.append(
            f"assumed: {network[-1].name} joins all hosts, though no switch does, and Slurm keeps a job under one"
        )
    if fabric.hosts_in_block and tiers and (tiers[-1].size or 0) > gpus:
        tiers[-1] = replace(tiers[-1], size=fabric.hosts_in_block * gpus)
        notes.append(f"assumed: a block is one {tiers[-1].name} domain, of {tiers[-1].size} GPUs")

    added = 0
    for level in range(1, max(map(len, paths)) + 1):
        counts = Counter(path[-min(level, len(path))] for path in paths).values()
        hosts = fabric.hosts_in_block if level == 1 and fabric.hosts_in_block else median_high(counts)
        below = (tiers[-1].size if tiers else None) or gpus
        size = hosts * gpus // below * below
        if len(counts) == 1 or size <= below:
            continue
        name = ("block" if fabric.hosts_in_block else "switch") + f"-{level}"
        tiers.append(tier := replace(network[min(added, len(network) - 1)], name=name, size=size))
        added += 1
        if set(counts) != {size // gpus}:
            notes.append(f"assumed: each {name} has {size // gpus} hosts; they have {min(counts)} to {max(counts)}")
        notes.append(
            f"assumed: {name} joins {size} GPUs at {BANDWIDTH.format(tier.bandwidth)}, as the file has no speeds"
        )
    if not added:
        notes.append("no tier is added, because no level of switches groups some of the nodes or NVLink domains")
    if replaced := [tier.name for tier in network[:-1]]:
        notes.append(f"the file's levels replace the tier(s) {', '.join(replaced)}")
    return replace(cluster, tiers=(*tiers, network[-1]), devices=devices, switches=fabric.switches), notes
