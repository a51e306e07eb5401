"""Where a step's time goes, by kind of kernel, from the trace that `run.profile_steps` writes."""

import json
import re
from collections import Counter

# The first match wins. A compiled kernel is named after the operations in it, and attention's after its products.
_KINDS = {
    "compiled pointwise": r"^triton_",
    "attention": r"sdpa|flash|fmha|cudnn|attention",
    "matrix products": r"nvjet|gemm|cutlass|cublas|xmma|^aten::(_scaled_mm|addmm_?|mm|matmul)$",
    "optimizer": r"adam|multi_tensor_apply",
    "copies and fills": r"memcpy|memset|copy|fill|^aten::(to|zero_|contiguous)$",
    "other": r"",
}
_CATEGORIES = {"cuda": ("kernel", "gpu_memcpy", "gpu_memset"), "cpu": ("cpu_op",)}
_LARGEST = 12


def kind_of(name):
    return next(kind for kind, pattern in _KINDS.items() if re.search(pattern, name, re.IGNORECASE))


def microseconds_by_name(events):
    """Each moment counts once, for the event that began first. Also returns the span from the first to the last."""
    events = sorted(events, key=lambda event: (event["ts"], -event["dur"]))
    totals, clock = Counter(), events[0]["ts"]
    for event in events:
        end = event["ts"] + event["dur"]
        totals[event["name"]] += max(0, end - max(clock, event["ts"]))
        clock = max(clock, end)
    return totals, clock - events[0]["ts"]


def print_profile(path, device):
    events = [e for e in json.loads(path.read_text())["traceEvents"] if e.get("cat") in _CATEGORIES[device.type]]
    if not events:
        raise SystemExit(f"The profiler recorded nothing on {device}.")
    by_name, span = microseconds_by_name(events)
    by_kind = Counter(gaps=span - by_name.total())
    for name, microseconds in by_name.items():
        by_kind[kind_of(name)] += microseconds
    for title, rows in (("by kind", by_kind.most_common()), ("largest kernels", by_name.most_common(_LARGEST))):
        print(f"  {title}")
        for name, microseconds in rows:
            print(f"  {microseconds / 1e3:9.1f} ms {microseconds / span:6.1%}  {name[:90]}")
