"""Tensors that say they are on a card. They lie in host memory, and their storage carries a record of its accesses."""

import threading
from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.card import libraries
from tests.card.streams import current_stream, host_waits_for

_TO_THE_HOST = {"item", "tolist", "equal", "nonzero", "__bool__", "__int__", "__float__", "__index__", "__repr__"}
_TAKE_HOST_TENSORS = {"__getitem__", "__setitem__"}
_READ_NO_CONTENTS = ("new_", "empty_like", "zeros_like", "ones_like")


class _State(threading.local):
    index = 0
    recording = None
    """While a graph is captured, what hears of each kernel."""
    may_wait = True


state = _State()
pinned_ranges = {}
"""By address, the bytes that cudaHostRegister has pinned."""


def is_on_card(tensor):
    return hasattr(tensor.untyped_storage(), "accesses")


def tensors_in(tree):
    if isinstance(tree, dict):
        tree = list(tree.values())
    if isinstance(tree, list | tuple):
        return [tensor for branch in tree for tensor in tensors_in(branch)]
    return [tree] if isinstance(tree, torch.Tensor) else []


@contextmanager
def as_it_really_is():
    with torch._C.DisableTorchFunction():
        yield


def run_kernel(name, function, args, kwargs):
    """One launch on the current stream, unless all that comes of it is a view or a shape."""
    given = tensors_in((args, kwargs))
    own = [x for x in given if is_on_card(x)]
    if name not in _TAKE_HOST_TENSORS and any(x.ndim and not is_on_card(x) for x in given):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
    versions = [_version(x) for x in own]
    earlier = [x.clone() for x in own] if state.recording else own
    result = function(*args, **kwargs)
    written = [(x, old) for x, old, version in zip(own, earlier, versions, strict=True) if _version(x) != version]
    made = [x for x in tensors_in(result) if not is_on_card(x)]
    for tensor in made:
        tensor.untyped_storage().accesses = {}
    if made or written:
        writes = [] if "empty" in name else made + [x for x, _ in written]
        current_stream().launch(name, [] if name.startswith(_READ_NO_CONTENTS) else own, writes)
        if state.recording:
            state.recording(lambda: function(*args, **kwargs), result, own, written, made)
    return result


def wait_for_card(name, reads=()):
    if state.recording or not state.may_wait:
        raise RuntimeError(f"{name} makes the host wait for the card, which is forbidden here")
    current_stream().launch(name, reads, [])
    host_waits_for(current_stream().clock)


class CardMode(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.__name__
        if name == "__get__":
            return _attribute(func, args[0])
        if name in ("to", "cpu", "cuda"):
            return _moved(name, args[0], args[1:], kwargs)
        if name == "pin_memory":
            return _pinned(args[0].clone())
        if name == "copy_" and is_on_card(args[0]) != is_on_card(args[1]):
            return _copy_across(*args, **kwargs)
        if _is_cuda(kwargs.get("device")):
            if name == "tensor":
                wait_for_card("torch.tensor")
            return run_kernel(name, func, args, kwargs | {"device": "cpu"})
        own = [x for x in tensors_in((args, kwargs)) if is_on_card(x)]
        if not own:
            return func(*args, **kwargs)
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert a CUDA tensor to numpy")
        if name in _TO_THE_HOST:
            wait_for_card(name, own)
            return func(*args, **kwargs)
        return run_kernel(name, libraries.answering(func), args, kwargs)


class _ThroughPython(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if any(map(is_on_card, tensors_in(args))):
            for tensor in tensors_in(result):
                vars(tensor.untyped_storage()).setdefault("accesses", {})
        return result


def run_backward(*args, real=torch.autograd._engine_run_backward, **kwargs):
    """Autograd's own kernels are called from C++, where `CardMode` would not see them."""
    with CardMode(), _ThroughPython():
        return real(*args, **kwargs)


def _version(tensor):
    return 0 if tensor.is_inference() else tensor._version


def _is_cuda(device):
    return device is not None and torch.device(device).type == "cuda"


def _attribute(getter, tensor):
    name = getter.__self__.__name__
    if name in ("device", "is_cuda", "is_cpu") and is_on_card(tensor):
        return {"device": torch.device("cuda", state.index), "is_cuda": True, "is_cpu": False}[name]
    return getter(tensor)


def _moved(name, tensor, args, kwargs):
    copy = kwargs.pop("copy", False)
    device, dtype, non_blocking, _ = torch._C._nn._parse_to(*(args if name == "to" else [name]), **kwargs)
    if device is None or _is_cuda(device) == is_on_card(tensor):
        if not is_on_card(tensor):
            return tensor.to(dtype, copy=copy)
        return run_kernel("to", torch.Tensor.to, (tensor, dtype), {"copy": copy})
    target = torch.empty_like(tensor, dtype=dtype)
    if _is_cuda(device):
        target.untyped_storage().accesses = {}
    return _copy_across(target, tensor, non_blocking)


def _pinned(tensor):
    tensor.untyped_storage().is_page_locked = True
    return tensor


def is_pinned(tensor):
    start, stop = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
    is_registered = any(low <= start and stop <= low + size for low, size in pinned_ranges.items())
    return is_registered or hasattr(tensor.untyped_storage(), "is_page_locked")


def _copy_across(target, source, non_blocking=False):
    """Only pinned memory is copied behind the host's back. Until the host has waited, what it finds there is NaN."""
    stream, is_upload = current_stream(), is_on_card(target)
    stream.launch("copy", [] if is_upload else [source], [target] if is_upload else [])
    if not non_blocking or not is_pinned(source if is_upload else target):
        wait_for_card("A copy between the host and the card")
    elif not is_upload:
        stream.deliver_when_waited_for(lambda values=source.clone(): target.copy_(values))  # noqa: B008
        return target.fill_(torch.nan)
    return target.copy_(source)
