"""A torch.compile backend for a machine without a card. It needs the CUDA build of torch.

The program runs on meta tensors. Each of its graphs goes through Inductor as if on an H100, every candidate of every
Triton kernel is compiled to a cubin, and the generated wrapper then runs with its launches reported and not made.
"""

import copy
import io
from contextlib import nullcontext, redirect_stderr
from types import SimpleNamespace

import torch
import triton
from torch._dynamo import device_interface
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only
from triton.backends.compiler import GPUTarget

CARD = torch.device("cuda", 0)
H100 = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    gcnArchName="",
    major=9,
    minor=0,
    total_memory=80 << 30,
    multi_processor_count=132,
    warp_size=32,
    regs_per_multiprocessor=2**16,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    L2_cache_size=50 << 20,
    shared_memory_per_block=48 << 10,
    shared_memory_per_block_optin=227 << 10,
    shared_memory_per_multiprocessor=228 << 10,
)


class Sm90Compiler:
    """`on_launch` hears of each Triton kernel: the name of its compiled function, and the bytes that it moves."""

    def __init__(self, on_launch):
        self._on_launch, self.cubins, self.sources = on_launch, {}, []
        _pretend_a_driver()
        CachingAutotuner.precompile = lambda kernel, *_, **__: self._build(kernel)
        GraphLowering.save_output_code = self.sources.append
        self._compile, self._backends = torch.compile, {}

    def compile(self, function, options=None, **keys):
        """In place of `torch.compile`."""
        name = getattr(function, "__name__", type(function).__name__)
        # Dynamo shares a graph among equal layers only if they share their backend.
        if name not in self._backends:
            self._backends[name] = aot_autograd(
                fw_compiler=lambda graph, inputs: self._lower(name, graph, inputs, options),
                bw_compiler=lambda graph, inputs: self._lower(f"{name}, backward", graph, inputs, options),
                partition_fn=min_cut_rematerialization_partition,
                decompositions=select_decomp_table(),
                keep_inference_input_mutations=True,
            )
        return self._compile(function, backend=self._backends[name], **keys)

    def _build(self, kernel):
        if kernel.fn.src not in self.cubins:
            self.cubins[kernel.fn.src] = [kernel._precompile_config(c).kernel.asm["cubin"] for c in kernel.configs]

    def _lower(self, name, graph, inputs, options):
        with _disable_current_modes(), torch._guards.tracing(None), torch.no_grad(), redirect_stderr(io.StringIO()):
            graph = torch.fx.GraphModule(graph, copy.deepcopy(graph.graph))
            for node in graph.graph.nodes:
                node.kwargs, node.meta = tree_map_only(torch.device, lambda _: CARD, dict(node.kwargs)), {}
            graph.recompile()
            with FakeTensorMode(shape_env=torch.fx.experimental.symbolic_shapes.ShapeEnv(), static_shapes=True):
                fakes = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=CARD) for x in inputs]
            compile_fx(graph, fakes, config_patches=options)
        return make_boxed_func(self._without_launches(name, self.sources[-1]))

    def _without_launches(self, name, source):
        """The wrapper's library calls, such as GEMMs, go to whichever dispatch mode is listening."""
        wrapper = {"__name__": "wrapper"}
        exec(source, wrapper)
        wrapper["empty_strided_cuda"] = lambda *shape: torch.empty_strided(*shape[:2], dtype=shape[2], device="meta")
        wrapper["copy_if_misaligned"] = lambda tensor: tensor
        for kernel in wrapper.values():
            if isinstance(kernel, CachingAutotuner):
                moved = 1e9 * kernel.inductor_meta["kernel_num_gb"]
                kernel.run = lambda *_, moved=moved, **__: self._on_launch(name, moved)
        return lambda *inputs: wrapper["call"](list(inputs))


def _pretend_a_driver():
    config.compile_threads, config.fx_graph_cache, torch._functorch.config.enable_autograd_cache = 1, False, False
    # The first has Inductor state each kernel's bytes. Folding constants would allocate on the card.
    config.benchmark_kernel, config.joint_graph_constant_folding, config.use_static_cuda_launcher = True, False, False
    # Its search for aligned GEMMs times them.
    config.shape_padding = False
    torch._C._ensureCUDADeviceGuardSet()
    torch._C._cuda_getCurrentRawStream = lambda device: 0
    torch.cuda._lazy_init, torch.cuda.set_device = (lambda: None), (lambda device: None)
    torch.cuda._DeviceGuard = lambda device: nullcontext()
    torch.cuda._exchange_device, torch.cuda._maybe_exchange_device = (lambda device: 0), (lambda device: 0)
    answers = {"get_device_properties": H100, "current_device": 0, "is_bf16_supported": True}
    for owner in (torch.cuda, device_interface.CudaInterface, device_interface.CudaInterface.Worker):
        for question, answer in answers.items():
            setattr(owner, question, lambda *_, answer=answer, **__: answer)
    device_interface.CudaInterface.is_available = lambda: True
    torch.utils._triton.has_triton.cache_clear()
    triton_helpers.set_driver_to_gpu = lambda: None
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
            get_current_device=lambda: 0,
            get_active_torch_device=lambda: CARD,
        )
    )
