"""The bytes of live tensors, counted at the dispatcher. It knows nothing of what Meshwright means to keep."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class LiveTensors(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._sizes, self.peak = {}, 0

    @property
    def current(self):
        return sum(self._sizes.copy().values())

    def least_peak(self, step, repeats):
        """gloo's threads let go of a finished exchange's buffers when they get to it, which can only add to a peak."""
        peaks = []
        for _ in range(repeats):
            self.peak = self.current
            step()
            peaks.append(self.peak)
        return min(peaks)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and id(storage := tensor.untyped_storage()) not in self._sizes:
                self._sizes[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self._sizes.pop, id(storage))
                self.peak = max(self.peak, self.current)
        return result
