"""What the CPU can do. Kernels are chosen by this and by shapes, never by timing, so a resume chooses the same."""

import functools
from pathlib import Path


@functools.cache
def has_feature(name: str) -> bool:
    """By its word in /proc/cpuinfo, which may also be a vendor's. Without that file, torch's own choices stand."""
    path = Path("/proc/cpuinfo")
    return path.exists() and name in path.read_text().partition("\n\n")[0].split()
