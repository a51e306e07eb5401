import subprocess
import sys
from pathlib import Path

import pytest

from meshwright.cli.cluster import cluster
from meshwright.cluster.file import load_cluster
from meshwright.errors import InputError

HARDWARE = Path(__file__).parents[1] / "fixtures/hardware"


def test_three_kinds_of_file_make_one_cluster_without_torch(tmp_path):
    files = {
        "--topo": "topo_bridged_pairs.txt",
        "--nccl-tests": "all_reduce_3_nodes.txt",
        "--slurm-topology": "tree.conf",
    }
    words = [f"{option}={HARDWARE / name}" for option, name in files.items()]
    command = [sys.executable, "-X", "importtime", "-m", "meshwright", "cluster", "dgx-a100", *words]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    (tmp_path / "printed.toml").write_text(done.stdout)
    built = load_cluster(str(tmp_path / "printed.toml"))
    assert [(tier.size, tier.bandwidth) for tier in built.tiers[1:]] == [(4, 10e9), (16, 5e9), (32, 5e9), (None, 5e9)]
    assert (built.devices, built.islands, len(built.switches)) == (64, ((0, 2), (1, 3)), 16)
    assert "all_reduce_3_nodes.txt:\n  12 ranks span switch-1: 5 GB/s and 10 us a hop" in done.stderr
    assert not {"torch", "numpy"} & {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def test_a_file_is_written_once_and_never_overwritten(tmp_path, capsys):
    out = tmp_path / "cluster.toml"
    cluster("dgx-h100", out=out)
    with pytest.raises(InputError, match="already exists"):
        cluster("dgx-a100", out=out)
    assert (load_cluster(str(out)), capsys.readouterr().out) == (load_cluster("dgx-h100"), "")


def test_a_refusal_leaves_no_file(tmp_path):
    with pytest.raises(InputError, match=r"tree\.conf has no header"):
        cluster("dgx-h100", topo=HARDWARE / "tree.conf", out=tmp_path / "cluster.toml")
    with pytest.raises(InputError, match="Cannot write"):
        cluster("dgx-h100", out=tmp_path / "missing/cluster.toml")
    assert not list(tmp_path.iterdir())
