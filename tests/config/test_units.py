import random

import pytest

from meshwright.config.units import BANDWIDTH, FLOPS, MEMORY, TIME


@pytest.mark.parametrize(
    ("kind", "texts", "value"),
    [
        (BANDWIDTH, "50 GB/s|400 Gb/s|400Gbps|400 gbit/s|50 GBps|0.05 TB/s|5e4 MB/s| 50\xa0GB / s|50 GB/S", 50e9),
        (MEMORY, "80 GiB|81920 MiB|80GIB", 80 * 2**30),
        (MEMORY, "80 GB|80 gbytes", 80e9),
        (FLOPS, "989 TFLOP/s|989 TFLOPS|989 tflops|0.989 PFLOP/s|989 TFLOPs/s", 989e12),
        (TIME, "5 us|5\N{MICRO SIGN}s|5 usec|0.005 ms|5000 ns|5e-6 s|5 microseconds", 5e-6),
    ],
)
def test_spellings_of_one_value(kind, texts, value):
    assert {kind.parse(text) for text in texts.split("|")} == {value}


@pytest.mark.parametrize(
    ("kind", "values", "reason"),
    [
        (BANDWIDTH, ["50 gb/s", "50 gbps", "50 GBPS"], "bits or bytes"),
        (BANDWIDTH, [50, 5e10, "50", "50 GB", "50 G/s", "nan GB/s", "inf GB/s", True, "9" * 500 + " B/s"], "its unit"),
        (BANDWIDTH, ["0 GB/s", "-1 GB/s", "1e999 GB/s", "50 B/s"], "between"),
        (BANDWIDTH, ["1,500 GB/s", "12,5 GB/s"], "comma"),
        (MEMORY, ["80 Gb", "80 gb"], "means bits"),
        (FLOPS, ["989 TFLOP", "989 TB/s"], "its unit"),
        (TIME, ["0 us", "60 s"], "between"),
    ],
)
def test_what_is_ambiguous_or_absurd_is_refused(kind, values, reason):
    for value in values:
        with pytest.raises(ValueError, match=reason):
            kind.parse(value)


def test_values_are_written_as_people_would():
    assert [MEMORY.format(size) for size in (79 * 2**30, 80 * 10**9)] == ["79 GiB", "80 GB"]
    assert (BANDWIDTH.format(22.6e9), FLOPS.format(2250e12), TIME.format(8e-6)) == ("22.6 GB/s", "2250 TFLOP/s", "8 us")


@pytest.mark.parametrize("kind", [MEMORY, BANDWIDTH, FLOPS, TIME])
def test_every_value_reads_back_exactly(kind):
    rng = random.Random(0)
    for _ in range(2000):
        value = kind.least * (kind.most / kind.least) ** rng.random()
        value = round(value) if kind is MEMORY else value
        assert kind.parse(kind.format(value)) == value
