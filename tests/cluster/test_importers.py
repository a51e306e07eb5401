import random
import re
from dataclasses import replace
from pathlib import Path

import pytest

from meshwright.cluster.file import check_cluster
from meshwright.cluster.hardware import Cluster, Tier
from meshwright.cluster.importers.nccl_log import parse_nccl_log
from meshwright.cluster.importers.nccl_tiers import apply_benchmark
from meshwright.cluster.importers.nvidia_smi import apply_topology, parse_topology
from meshwright.cluster.importers.slurm import apply_fabric, expand_hostlist, parse_slurm_topology
from meshwright.cluster.presets import DEVICES
from meshwright.errors import InputError

TOPO, LOG, TREE, BLOCKS, SHOWN_TREE, SHOWN_BLOCKS = (
    (Path(__file__).parents[1] / "fixtures/hardware" / name).read_text()
    for name in (
        "topo_bridged_pairs.txt",
        "all_reduce_3_nodes.txt",
        "tree.conf",
        "blocks.conf",
        "scontrol_tree.txt",
        "scontrol_blocks.txt",
    )
)
NODES = Cluster("nodes", DEVICES["h100"], (Tier("nvlink", 8, 350e9, 2e-6), Tier("network", None, 45e9, 8e-6)))
RACKS = Cluster("racks", DEVICES["gb200"], (Tier("nvlink", 72, 680e9, 2e-6), NODES.tiers[1]))


def with_topo(text, base=NODES):
    return apply_topology(base, parse_topology(text, "input"))


def with_slurm(text, base=NODES):
    return apply_fabric(base, parse_slurm_topology(text, "input"))


def only_run(text):
    return parse_nccl_log(text, "input")[0][0]


def with_log(text, base=NODES):
    return apply_benchmark(base, only_run(text))


def shape(cluster):
    return [(tier.name, tier.size, tier.bandwidth / 1e9) for tier in cluster.tiers]


def matrix(gpus, link, gap="\t"):
    rows = [[f"GPU{a}", *("X" if a == b else link(a, b) for b in range(gpus)), "0-7"] for a in range(gpus)]
    return "\n".join(gap.join(row) for row in [[*(row[0] for row in rows), "CPU Affinity"], *rows])


def log(hosts, gpus, busbw, *, passes=2, small_us=28, card="NVIDIA H100", listed=slice(None)):
    ranks = hosts * gpus
    algbw = busbw / (passes * (ranks - 1) / ranks)
    lines = [f"# Rank {r} Pid 7 on n{r // gpus} device {r % gpus} [0x1a] {card}" for r in range(ranks)][listed]
    lines += ["# size count type redop time algbw busbw error", f"8 2 float sum {small_us} 0.00 0.00 1e-07"]
    return "\n".join([*lines, f"{2**32} {2**30} float sum {2**32 / algbw / 1e3:.1f} {algbw:.2f} {busbw:.2f} 1e-07"])


@pytest.mark.parametrize("text", [TOPO, TOPO.replace("\x1b", ""), "$ nvidia-smi topo -m\r\n" + TOPO.expandtabs()])
def test_bridged_pairs_become_islands_within_a_node(text):
    cluster, _ = with_topo(text)
    assert cluster.islands == ((0, 2), (1, 3))
    assert shape(cluster) == [("nvlink", 2, 80), ("node", 4, 10), ("network", None, 10)]


@pytest.mark.parametrize(
    ("gpus", "link", "base", "first"),
    [
        (8, "NV18", NODES, ("nvlink", 8, 350)),
        (4, "NV6", NODES, ("nvlink", 4, 350)),
        (8, "NV12", NODES, ("nvlink", 8, 240)),
        (8, "SYS", NODES, ("node", 8, 10)),
        (1, "", NODES, ("node", 1, 10)),
        (4, "NV18", RACKS, ("nvlink", 72, 680)),
    ],
)
def test_a_node_with_one_kind_of_link(gpus, link, base, first):
    cluster, _ = with_topo(matrix(gpus, lambda *_: link), base)
    assert (shape(cluster)[:-1], cluster.islands) == ([first], ())


def test_any_grouping_of_gpus_is_recovered():
    rng = random.Random(0)
    for _ in range(200):
        group = [rng.randrange(4) for _ in range(rng.randint(1, 16))]
        islands = sorted(tuple(gpu for gpu, its in enumerate(group) if its == label) for label in set(group))
        # A chain in a random order, so that most of an island is joined only through others.
        chains = [rng.sample(island, len(island)) for island in islands]
        links = {frozenset(chain[i : i + 2]) for chain in chains for i in range(len(chain))}
        text = matrix(len(group), lambda *pair, links=links: "NV2" if set(pair) in links else "PHB", rng.choice(" \t"))
        topology = parse_topology(text, "input")
        assert (topology.gpus, topology.islands) == (len(group), tuple(islands))
        check_cluster(apply_topology(with_slurm(TREE)[0], topology)[0], "result")


@pytest.mark.parametrize(
    ("text", "base", "tier", "bandwidth", "latency_us"),
    [
        (log(1, 8, 300), NODES, 0, 300, 2),
        (log(1, 8, 480), NODES, 0, 360, 2),  # Reduced in the switch.
        (log(1, 8, 385, passes=1), NODES, 0, 385, 4),
        (log(2, 8, 300, small_us=68), NODES, 1, 20, 20),  # Half of the bus bandwidth crosses.
        (log(2, 8, 470, small_us=68), NODES, 1, 45, 20),  # NVLink was the limit.
        (log(2, 8, 320, passes=1, small_us=40), NODES, 1, 40, 12),
        (log(4, 8, 320, small_us=68), NODES, 1, 40, 10),
        (log(4, 8, 320, small_us=68, listed=slice(-1, None)), NODES, 1, 40, 10),
        (log(4, 8, 320, small_us=68, listed=slice(0)), NODES, 1, 40, 10),
        (log(4, 1, 24), NODES, 1, 24, 7),
        (log(18, 4, 650, small_us=142, card="GB200"), RACKS, 0, 650, 1),
        (log(72, 4, 400, small_us=324, card="GB200"), RACKS, 1, 45, 10),  # A ring cannot fill a rack's cards.
    ],
    ids=range(12),
)
def test_a_run_measures_the_tier_that_it_spans(text, base, tier, bandwidth, latency_us):
    cluster, _ = with_log(text, base)
    measured = cluster.tiers[tier]
    assert (measured.bandwidth, measured.latency_s) == pytest.approx((bandwidth * 1e9, latency_us * 1e-6))
    assert cluster.tiers[1 - tier] == base.tiers[1 - tier]


def test_any_run_gives_its_ranks_and_its_collective():
    rng = random.Random(0)
    for _ in range(200):
        hosts, gpus, passes = rng.randint(1, 20), rng.choice([2, 4, 8]), rng.choice([1, 2])
        run = only_run(log(hosts, gpus, rng.uniform(3, 900), passes=passes))
        assert (run.ranks, run.hosts, run.all_reduce) == (hosts * gpus, hosts, passes == 2)


def test_labels_and_log_lines_do_not_change_a_run():
    noisy = re.sub(r"(?m)^", " 0: ", LOG.replace("#\n", "gpu01:41:41 [0] NCCL INFO Connected all rings\n"))
    assert only_run(noisy) == only_run(LOG)


def test_what_a_run_does_not_show_is_kept_and_told():
    cluster, notes = with_log("\n".join(LOG.splitlines()[:-3]))
    assert cluster.tiers[1].bandwidth == 45e9
    assert "network keeps its bandwidth" in str(notes)
    assert "this ran on NVIDIA A100" in str(notes)


def test_one_tier_cannot_take_a_run_over_two():
    with pytest.raises(InputError, match="--topo"):
        with_log(LOG, replace(NODES, tiers=NODES.tiers[1:]))


def test_a_tree_gives_a_tier_for_each_level():
    cluster, notes = with_slurm(TREE)
    assert ([tier.size for tier in cluster.tiers], cluster.devices) == ([8, 32, 64, None], 128)
    assert cluster.switches["gpu08"] == ("core", "pod0", "leaf1")
    assert "LinkSpeed is not used" in str(notes)
    assert with_slurm(TREE, cluster)[0] == cluster


@pytest.mark.parametrize(("base", "sizes"), [(RACKS, [72, 144, None]), (NODES, [8, 144, 288, None])])
def test_blocks_are_nvlink_domains_where_those_span_nodes(base, sizes):
    cluster, _ = with_slurm(BLOCKS, base)
    assert [tier.size for tier in cluster.tiers] == sizes
    assert cluster.switches["r3-tray18"] == ("rack2+1", "rack3")


@pytest.mark.parametrize("base", [NODES, RACKS], ids=["nodes", "racks"])
@pytest.mark.parametrize(("shown", "conf"), [(SHOWN_TREE, TREE), (SHOWN_BLOCKS, BLOCKS)], ids=["tree", "blocks"])
def test_what_scontrol_shows_equals_its_topology_conf(shown, conf, base):
    expected, _ = with_slurm(conf, base)
    for text in (shown, f"me@login:~$ scontrol show topology\n{shown}", "\n".join(reversed(shown.splitlines()))):
        cluster, _ = with_slurm(text, base)
        assert (cluster, cluster.switches) == (expected, expected.switches)


def test_blocks_keep_their_places_when_some_are_left_out():
    cluster, _ = with_slurm(re.sub("BlockName=rack1.*", "", SHOWN_BLOCKS), RACKS)
    assert cluster.switches["r2-tray01"][0] == cluster.switches["r3-tray01"][0] != cluster.switches["r0-tray01"][0]


@pytest.mark.parametrize(
    ("shown", "empty"),
    [
        (SHOWN_TREE, "SwitchName=spare Level=0 LinkSpeed=1"),
        (SHOWN_TREE, "SwitchName=spare Level=0 LinkSpeed=1 Nodes=(null)"),
        (SHOWN_BLOCKS, "BlockName=spare BlockIndex=9 BlockSize=18"),
    ],
    ids=range(3),
)
def test_a_switch_or_a_block_may_have_no_host_yet(shown, empty):
    assert with_slurm(shown + empty)[0].switches == with_slurm(shown)[0].switches


def test_topology_yaml_is_sent_to_scontrol():
    with pytest.raises(InputError, match="Give the output of `scontrol show topology`"):
        parse_slurm_topology("- topology: main", "topology.yaml")


def test_the_oddities_of_real_trees_are_told():
    cluster, notes = with_slurm("SwitchName=a Nodes=n[1-4]\nSwitchName=b Nodes=n[4-8]\nSwitchName=c Nodes=login")
    assert (cluster.switches["n4"], cluster.tiers[1].size) == (("a",), 32)
    for expected in ("n4 is under a, its first", "no switch does", "they have 1 to 4"):
        assert expected in str(notes)


def test_any_regular_tree_is_recovered_in_any_order():
    rng = random.Random(0)
    for _ in range(100):
        hosts, leaves, pods = (rng.randint(2, 5) for _ in range(3))
        lines = [f"SwitchName=p{p}l{s} Nodes=p{p}l{s}n[01-{hosts:02}]" for p in range(pods) for s in range(leaves)]
        lines += [f"SwitchName=p{p} Switches=p{p}l[0-{leaves - 1}]" for p in range(pods)]
        lines += [f"SwitchName=top{t} Switches=p[0-{pods - 1}]" for t in range(rng.randrange(3))]
        cluster, _ = with_slurm("\n".join(rng.sample(lines, len(lines))))
        assert [tier.size for tier in cluster.tiers] == [8, 8 * hosts, 8 * hosts * leaves, None]
        assert len(cluster.switches) == hosts * leaves * pods
        assert all(path[-2:] == (host[:2], host[:4]) for host, path in cluster.switches.items())


def test_hostlists():
    assert expand_hostlist("n[08-10,7],r[0-1]g[1-2]-ib,x", 9) == [
        "n08",
        "n09",
        "n10",
        "n7",
        "r0g1-ib",
        "r0g2-ib",
        "r1g1-ib",
        "r1g2-ib",
        "x",
    ]


@pytest.mark.parametrize(
    ("importer", "text", "expected"),
    [
        (with_topo, LOG, "no header"),
        (with_topo, TOPO.split("\n", 1)[1], "line 1: expected the header"),
        (with_topo, "\n".join(TOPO.splitlines()[:3]), "names 4 GPUs and has rows for 2"),
        (with_topo, TOPO.replace("NV4", "SYS", 1), "line 4: the row of GPU2 disagrees"),
        (with_topo, TOPO.replace("NV4", "OK"), "line 2: found 'OK'"),
        (with_topo, TOPO + TOPO, "another row follows"),
        (with_log, TOPO, "no results"),
        (with_log, LOG.replace("Group  0", "Group  1") * 2, "2 runs, and none can be used"),
        (with_log, LOG.replace(": 0 OK", ": 3 FAILED"), "wrong values"),
        (with_log, LOG.replace("  -1", "   0"), "has a root"),
        (with_log, LOG.replace("Group  0", "Group  1"), "NCCL_TESTS_SPLIT"),
        (with_log, LOG.replace("76.0", "nan"), "size over time"),
        (with_log, LOG.replace("76.0", "76,0"), "expected numbers"),
        (with_log, LOG[:-50], "cut short"),
        (with_log, "# Collective test starting: alltoall_perf\n" + LOG, "alltoall_perf is not"),
        (with_log, log(4, 8, 300, listed=slice(4)), "lists 4 ranks"),
        (with_log, log(64, 8, 2, listed=slice(0)), "do not tell how many"),
        (with_log, log(2, 4, 95, listed=slice(0)), "on one host or on several"),
        (with_log, log(1, 16, 300), "Add --topo"),
        (with_slurm, "# Nothing", "names no host"),
        (with_slurm, "SwitchName=a Nodes=n[0-999999999999]", "too many names"),
        (with_slurm, "SwitchName=a Nodes=n[0-999][0-999][0-999]", "too many names"),
        (with_slurm, "SwitchName=a Nodes=n[4-1]", "rising range"),
        (with_slurm, "SwitchName=a Nodes=n[1-4", "not a name"),
        (with_slurm, "SwitchName=a Node=n1", "'Node=n1' does not belong"),
        (with_slurm, "SwitchName=a Nodes=n1 Switches=b", "either"),
        (with_slurm, "Include other.conf", "not followed"),
        (with_slurm, TREE + TREE, "line 11: an earlier line"),
        (with_slurm, TREE + BLOCKS, "mixed"),
        (with_slurm, TREE.replace("leaf[2-3]", "leaf[2-4]"), "line 8: no line defines the switch leaf4"),
        (with_slurm, TREE.replace("leaf[2-3]", "leaf[2-3],core"), "loop"),
        (with_slurm, BLOCKS.replace("18,36", "18,20"), "multiple of the one before"),
        (with_slurm, SHOWN_BLOCKS.replace("=36", "=20"), "multiple of the smaller ones"),
        (with_slurm, SHOWN_BLOCKS.replace("Index=1", "Index=x"), "line 2: 'x' is not a whole number"),
        (with_slurm, SHOWN_TREE.replace(" Switches=pod[0-1]", ""), "lacks its Switches"),
        (with_slurm, "RingName=r0 RingIndex=0 Nodes=n[1-4]", "Only trees and blocks"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else None,
)
def test_a_refusal_names_the_file_and_the_cause(importer, text, expected):
    with pytest.raises(InputError, match="^input.*" + re.escape(expected)):
        importer(text)


@pytest.mark.parametrize(
    ("importer", "text"),
    [(with_topo, TOPO), (with_log, LOG), *((with_slurm, text) for text in (TREE, BLOCKS, SHOWN_TREE, SHOWN_BLOCKS))],
    ids=range(6),
)
def test_damage_gives_a_cluster_or_a_refusal_and_never_a_crash(importer, text):
    rng, outcomes = random.Random(0), set()
    for _ in range(500):
        start = rng.randrange(len(text))
        patch = rng.choice(["", "\n", " ", "0", "-", "[", "]", "=", ",", "\\", "\0", "nan", "1e999", "9" * 5000, "²"])
        try:
            check_cluster(importer(text[:start] + patch + text[start + rng.choice([0, 1, 5, 60]) :])[0], "result")
            outcomes.add("read")
        except InputError:
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}
