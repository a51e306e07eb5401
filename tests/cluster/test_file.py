import random
import re
from dataclasses import replace
from pathlib import Path

import pytest

from meshwright.cluster.file import cluster_to_toml, load_cluster
from meshwright.cluster.hardware import Cluster, Device, Tier
from meshwright.cluster.presets import CLUSTERS, DEVICES
from meshwright.errors import InputError
from tests.support.program import MESHWRIGHT, run

ROOT = Path(__file__).parents[2]
GOOD = (ROOT / "tests/fixtures/hardware/cluster.toml").read_text()


@pytest.fixture
def load(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "lab.toml").write_text(text, encoding)
        return load_cluster(str(tmp_path / "lab.toml"))

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_changes_a_preset_device_and_counts_its_devices(load, encoding):
    tiers = (Tier("nvlink", 8, 360e9, 2e-6), Tier("rack", 32, 50e9, 5e-6), Tier("spine", None, 25e9, 1e-5))
    device = replace(DEVICES["h100"], memory_bytes=80 * 2**30)
    assert load(GOOD.replace("\n", "\r\n"), encoding) == Cluster("lab", device, tiers, devices=256)


def test_counts_may_be_quoted(load):
    assert load(re.sub(r"= (\d+)", r'= "\1"', GOOD)) == load(GOOD)


def test_three_figures_describe_a_device(load):
    device = load(GOOD.replace('preset = "h100"', 'name = "X1"\npeak = "600 TFLOP/s"')).device
    assert device == Device("X1", "cuda", 80 * 2**30, 600e12, 420e12, 30e12, 300e12, 2e12, 6e-6)


def test_a_cpu_may_be_faster_in_fp32_than_its_bf16_peak(load):
    text = GOOD.replace('preset = "h100"', 'name = "x"\ntype = "cpu"\npeak = "9 GFLOP/s"\nfp32 = "50 GFLOP/s"')
    assert load(text).device.fp32_flops == 50e9


def test_the_example_in_the_manual(load):
    example = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/cluster-files.md").read_text(), re.DOTALL)[0]
    assert load(example).devices == 256


@pytest.mark.parametrize("name", CLUSTERS)
def test_presets_survive_a_file(load, name):
    assert load(cluster_to_toml(load_cluster(name))) == CLUSTERS[name]


def test_random_clusters_survive_a_file(load):
    rng = random.Random(0)
    for _ in range(150):
        peak, size, tiers = 10 ** rng.uniform(9, 16), 1, []
        rates = [peak * rng.uniform(0.01, 1) for _ in range(3)]
        device = Device(
            'a "b" \\ é👩\u200d🔧', "cuda", rng.randrange(2**20, 2**40), peak, *rates, peak / 7e2, rng.random()
        )
        for level in reversed(range(rng.randint(1, 6))):
            size *= rng.randint(1, 8)
            tiers.append(Tier(f"t{level}", size if level else None, 10 ** rng.uniform(4, 13), rng.uniform(1e-7, 1e-3)))
        switches = {f"host-{host}": ("top", f"s{rng.randrange(3)}") for host in range(rng.randrange(80))}
        devices, islands = rng.choice([None, rng.randint(1, 9999)]), rng.choice([(), ((0, 2), (1,))])
        cluster = Cluster("# lab", device, tuple(tiers), devices, islands, switches)
        loaded = load(cluster_to_toml(cluster))
        assert (loaded, loaded.switches) == (cluster, switches)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("version = 1", "version = 2\nnew_key = 1", "Upgrade Meshwright"),
        ("version = 1", "version = true", "write version = 1"),
        ("version = 1", "version = ", "not valid TOML"),
        ("version = 1", "devices = 64", "the last tier's size says 256"),
        ("version = 1", "islands = [[0, 1], [1]]", "each once"),
        ("version = 1", 'switches = [{path=["a"], hosts=["n"]}, {path=["b"], hosts=["n"]}]', "n is also under a"),
        ("[[tiers]]", "[[tier]]", "Did you mean tiers?"),
        ("memory", "memroy", "device.memroy is not a key here. Did you mean memory?"),
        ('"h100"', '"h1000"', "Did you mean h100?"),
        ('preset = "h100"', 'name = "x"', "device.peak is missing"),
        ('memory = "80 GiB"', 'type = "tpu"', '"cuda" or "cpu"'),
        ('memory = "80 GiB"', 'matmul = "9 PFLOP/s"', "device.matmul is 9000 TFLOP/s, above the peak"),
        ('"80 GiB"', "80", 'device.memory = 80: it must be a number with its unit, in quotes, such as "80 GiB"'),
        ('"400 Gb/s"', '"400 gb/s"', "[[tiers]] number 2, bandwidth = '400 gb/s': gb could mean bits or bytes"),
        ('"5 us"', "nan", "latency = nan"),
        ('"5 us"', '"-5 us"', "between 1 ns and 10 s"),
        ("size = 32", "size = 12", "a multiple of 8, such as 16"),
        ("size = 32", "", "Only the last tier may leave it out"),
        *[("size = 256", f"size = {size}", "from 1 to 2,000,000") for size in (0, -8, 10**9, "nan", 2.5, "true")],
        ('"rack"', '"nvlink"', "an earlier tier has that name"),
        pytest.param("size = 256", "[[tiers]]\n" * 5000, "there are 5,003 [[tiers]]. Give 1 to 16", id="many tiers"),
    ],
)
def test_a_refusal_names_the_file_the_key_and_what_would_work(load, old, new, expected):
    with pytest.raises(InputError, match=r"lab\.toml.*" + re.escape(expected)):
        load(GOOD.replace(old, new))


@pytest.mark.parametrize(
    ("old", "new", "line"),
    [('"80 GiB"', "80", 6), ('"400 Gb/s"', '"400 gb/s"', 17), ('latency = "10 us"', "", 20), ('"5 us"', "5 us", 18)],
)
def test_a_refusal_names_the_line_of_the_key_or_of_the_table_that_lacks_it(load, old, new, line):
    with pytest.raises(InputError, match=rf"lab\.toml.* line {line}\b"):
        load(GOOD.replace(old, new))


def test_a_name_that_the_locale_cannot_show_does_not_cost_the_plan(tmp_path):
    (tmp_path / "LAB.TOML").write_text(GOOD.replace("lab", "Zoë"), encoding="utf-8")
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    words = ("plan", "model.source=tiny", "--devices=8", "--cluster", tmp_path / "LAB.TOML")
    assert r"Zo\xeb" in run(*MESHWRIGHT, *words, env=ascii_only, cold=True).stdout


def test_any_value_under_any_key_gives_a_cluster_or_a_refusal(load):
    lines = cluster_to_toml(replace(load(GOOD), islands=((0,),), switches={"n": ("s",)})).splitlines()
    values = ["0", "inf", "[]", "[[]]", "[{}]", "{}", '""', '"x"', "true", "1979-05-27", "0x" + "f" * 5000]
    for index, line in enumerate(lines):
        for value in values if "=" in line else ():
            try:
                outcome = load("\n".join([*lines[:index], f"{line.split()[0]} = {value}", *lines[index + 1 :]]))
            except InputError as error:
                outcome = str(error)
            assert isinstance(outcome, Cluster) or line.split()[0] in outcome


@pytest.mark.parametrize("source", ["dgx-h10", "", "x" * 5000, "~nobody-here/a", "a\0"], ids=range(5))
def test_an_unknown_source_lists_the_presets(source):
    with pytest.raises(InputError, match=r"neither a file nor a preset.*dgx-h100"):
        load_cluster(source)
