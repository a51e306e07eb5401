"""What NVIDIA's datasheets say of a card. Its dense bf16 peak is half of the figure "with sparsity"."""

import re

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
