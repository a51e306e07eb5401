"""Known cards and clusters, which can be named instead of described. docs/cost-model.md gives the sources.

A card's dense bf16 peak is half of the figure that NVIDIA's datasheet gives "with sparsity".
"""

import re

from meshwright.cluster.hardware import Cluster, Device, Tier
from meshwright.errors import InputError

# The first match wins, so a variant stands before its family. None marks a variant whose peak is not listed here.
_BF16_TFLOPS: dict[str, float | None] = {
    r"\bMIG\b|-\d+[CQ]\b": None,  # A slice of a card, or a virtual GPU.
    r"\bA(100|800)\b": 312,
    r"\bH(100|800) PCIe\b": 756,
    r"\bH(100|200) NVL\b": 835,
    r"\bH\d00 (PCIe|NVL)\b": None,
    r"\b(H100|H800|H200|GH200)\b": 989,
    r"\bGB200\b": 2500,
    r"\bB200\b": 2250,
    r"\bL40S\b": 362,
}


def datasheet_peak_flops(device_name: str) -> float | None:
    """FLOP/s for the name that CUDA reports, or None for an unknown device, whose peak must then be measured."""
    tflops = next((peak for pattern, peak in _BF16_TFLOPS.items() if re.search(pattern, device_name)), None)
    return None if tflops is None else tflops * 1e12


def is_known_to_lack_fp8(device_name: str) -> bool:
    """Cards older than Ada and Hopper. A run asks the card itself."""
    return bool(re.search(r"\b(A(10G?|30|40|100|800)|V100|T4|RTX (A\d+|[23]0\d0))\b", device_name))


_GIB, _T, _G = 2**30, 1e12, 1e9

NETWORK_EFFICIENCY = 0.9
"""The share of a network card's line rate that collectives reach."""

# Memory; dense bf16 peak; sustained bf16, fp32 and attention rates; memory bandwidth; a kernel's overhead.
DEVICES = {
    "a100": Device("A100-SXM4-80GB", "cuda", 79 * _GIB, 312 * _T, 250 * _T, 19 * _T, 165 * _T, 1.7 * _T, 8e-6),
    "h100": Device("H100 SXM", "cuda", 79 * _GIB, 989 * _T, 679 * _T, 50 * _T, 423 * _T, 2.9 * _T, 6e-6),
    "h200": Device("H200 SXM", "cuda", 139 * _GIB, 989 * _T, 679 * _T, 50 * _T, 423 * _T, 4.2 * _T, 6e-6),
    "b200": Device("B200", "cuda", 178 * _GIB, 2250 * _T, 1008 * _T, 65 * _T, 787 * _T, 6.5 * _T, 6e-6),
    "gb200": Device("GB200", "cuda", 184 * _GIB, 2500 * _T, 1560 * _T, 70 * _T, 880 * _T, 6.5 * _T, 6e-6),
}


def _cluster(name: str, device: str, domain: int, nvlink_gb_s: float, card_gbit_s: float) -> Cluster:
    """Each GPU has a network card of its own."""
    nvlink = Tier("nvlink", domain, nvlink_gb_s * _G, 2e-6)
    network = Tier("network", None, NETWORK_EFFICIENCY * card_gbit_s * _G / 8, 8e-6)
    return Cluster(name, DEVICES[device], (nvlink, network))


CLUSTERS = {
    cluster.name: cluster
    for cluster in (
        _cluster("dgx-a100", "a100", 8, 230, 200),
        _cluster("dgx-h100", "h100", 8, 360, 400),
        _cluster("dgx-h200", "h200", 8, 360, 400),
        _cluster("dgx-b200", "b200", 8, 680, 400),
        _cluster("gb200-nvl72", "gb200", 72, 680, 400),
    )
}


def lacks_fp8(device_name: str, instead: str = "bf16") -> InputError:
    return InputError(
        f"{device_name} has no fp8 arithmetic, which came with Ada and Hopper. Use train.precision={instead}."
    )
