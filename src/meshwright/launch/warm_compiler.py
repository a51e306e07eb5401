"""For the fork server to import: what every CPU rank of every attempt would do before its first kernel."""

from contextlib import suppress

import torch._functorch._aot_autograd.autograd_cache
import torch._inductor.compile_fx  # noqa: F401
from torch._inductor.codecache import CppPythonBindingsCodeCache, torch_key
from torch._inductor.cpu_vec_isa import pick_vec_isa

# The ranks meet a broken toolchain themselves, and say so.
with suppress(Exception):
    pick_vec_isa()
    torch_key()
    # The first kernel of a process runs the preprocessor, to find its precompiled header.
    CppPythonBindingsCodeCache.load_pybinding(["float*"], 'extern "C" void kernel(float*) {}', device_type="cpu")
