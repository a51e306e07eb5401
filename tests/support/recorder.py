"""What a CUDA graph does, on the CPU: operations are recorded without effect, and replayed without the Python."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations, self.overwritten = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        assert func is not torch.ops.aten._local_scalar_dense.default, "a graph cannot hand a value to the host"
        assert func.namespace == "aten", f"a graph may not hold {func}"
        given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
        for argument in func._schema.arguments:
            if argument.alias_info and argument.alias_info.is_write:
                self.overwritten.append((given[argument.name], given[argument.name].clone()))
        result = func(*args, **kwargs)
        if not func.is_view:
            self.operations.append((func, args, kwargs, result))
        return result


def run_and_record(function):
    function()
    with _Recorder() as recorder:
        function()
    for tensor, earlier in reversed(recorder.overwritten):
        tensor.copy_(earlier)

    def replay():
        for func, args, kwargs, places in recorder.operations:
            for place, result in zip(tree_leaves(places), tree_leaves(func(*args, **kwargs)), strict=True):
                place.copy_(result)

    return replay
