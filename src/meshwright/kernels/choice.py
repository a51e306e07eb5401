"""Which kernels this process may use. The self-check narrows the choice before the first step."""

from dataclasses import dataclass, field

import torch


@dataclass
class KernelChoice:
    compile: bool | None = None
    """Whether the fused functions are compiled. Until a run decides, they are on CUDA alone."""
    rejected: dict[str, str] = field(default_factory=dict)
    """By a kernel's name, what was wrong with it."""

    def allows(self, name: str) -> bool:
        return name not in self.rejected

    def compiles(self, name: str, device: torch.device) -> bool:
        return self.allows(name) and (device.type == "cuda" if self.compile is None else self.compile)

    def reset(self, compile: bool | None = None) -> None:
        self.compile, self.rejected = compile, {}


CHOICE = KernelChoice()
