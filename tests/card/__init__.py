"""An emulated H100, on which the real program takes its CUDA branches and computes real numbers.

It shows results, the order of streams, and where the host waits. It says nothing of speed, of memory, or of what the
real libraries accept and compute.
"""

import os
import threading
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.utils.checkpoint

from meshwright.ops.fusion import compiled_form
from tests.card import graphs, libraries, nccl, streams, tensors

_PROPERTIES = SimpleNamespace(name="NVIDIA H100 80GB HBM3", total_memory=85_017_493_504, major=9, minor=0)
_RUNTIME = SimpleNamespace(
    cudaHostRegister=lambda address, size, flags: tensors.pinned_ranges.update({address: size}),
    cudaHostUnregister=tensors.pinned_ranges.pop,
)


def _in_card_mode(thread, run=threading.Thread._bootstrap_inner):
    with tensors.CardMode():
        run(thread)


_REPLACEMENTS = nccl.REPLACEMENTS | {
    torch.cuda: {
        "device_count": lambda: len([card for card in os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",") if card]),
        "set_device": lambda device: setattr(tensors.state, "index", device.index),
        "get_device_properties": lambda device=None: _PROPERTIES,
        "get_device_name": lambda device=None: _PROPERTIES.name,
        "get_device_capability": lambda device=None: (_PROPERTIES.major, _PROPERTIES.minor),
        # Memory is not emulated.
        "max_memory_allocated": lambda device=None: 1,
        "reset_peak_memory_stats": lambda device=None: None,
        "synchronize": lambda device=None: tensors.wait_for_card("synchronize"),
        "set_sync_debug_mode": lambda mode: setattr(tensors.state, "may_wait", mode != "error"),
        "cudart": lambda: _RUNTIME,
        "check_error": lambda status: None,
        "Stream": streams.Stream,
        "Event": streams.Event,
        "stream": streams.on_stream,
        "current_stream": streams.current_stream,
        "CUDAGraph": graphs.Graph,
        "graph": graphs.capture,
    },
    torch.backends.cuda: {
        "can_use_cudnn_attention": partial(libraries.takes, cudnn=True),
        "can_use_flash_attention": partial(libraries.takes, cudnn=False),
    },
    torch: {"compile": graphs.compile_as_one_kernel},
    torch.autograd: {"_engine_run_backward": tensors.run_backward},
    # Its hook for saved tensors runs inside a kernel, where the device reads as the CPU.
    torch.utils.checkpoint: {"_allowed_determinism_checks_to_fns": {"default": torch.Tensor.size}},
    torch.compiler: {"is_compiling": lambda: graphs.compiler.is_inside, "set_stance": graphs.set_stance},
    threading.Thread: {"_bootstrap_inner": _in_card_mode},
}


@contextmanager
def emulated_card():
    # Its import copies some of torch.cuda's functions.
    import torch._dynamo  # noqa: F401

    compiled_form.cache_clear()
    with ExitStack() as stack:
        stack.callback(compiled_form.cache_clear)
        for owner, replacements in _REPLACEMENTS.items():
            stack.enter_context(patch.multiple(owner, **replacements))
        yield stack.enter_context(tensors.CardMode())
