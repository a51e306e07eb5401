"""A MODEL of one step on an H100, beside torchtitan's, from each program's real operators and Inductor's real kernels.

make model-step, or: python benchmarks/modelled_step.py [--shapes 1B] [--profile]

It needs the CUDA build of torch and no card. Every kernel is compiled for sm_90, and none is run. A kernel takes its
launch, and its bytes or its FLOPs, whichever is slower. The host's time is not modelled. Exits with status 1 if a
target is missed.
"""

import argparse
import sys
from collections import Counter, defaultdict
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
from bare_step import BareStep
from gpu import BOTH, SHAPES
from gpu_runs import GLOBAL_BATCH
from sm90 import Sm90Compiler
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from meshwright.ops import attention
from meshwright.ops.choice import CHOICE
from meshwright.parallel.zero import ShardedParameters
from meshwright.spec.partition import LOSS_CHUNK_TOKENS

# An H100's measured rates. Attention's counts causal FLOPs, and the backward pass as twice the forward. The time of a
# launch is an estimate.
GEMM_FLOPS, FP8_FLOPS, ATTENTION_FLOPS, BYTES_PER_S, LAUNCH_S = 679e12, 1192e12, 423e12, 2.9e12, 2e-6
MICRO_BATCH = {"1B": 2, "8B-wide": 1}
LEAST_SPEED_UP, MOST_QUANTIZING = 1.10, 0.07
META, aten = torch.device("meta"), torch.ops.aten
_FREE = ("empty", "new_empty", "_unsafe_view", "_reshape_alias", "_conj")
_ONLY_WRITE = ("copy_", "zero_", "fill_")


class Account(TorchDispatchMode):
    """Launches, bytes and seconds by kernel. Dynamo does not trace under a mode, unless it says that it may."""

    def __init__(self):
        super().__init__()
        self.rows = defaultdict(Counter)

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def add(self, name, moved, arithmetic_s=0.0):
        self.rows[name].update(launches=1, bytes=moved, seconds=LAUNCH_S + max(moved / BYTES_PER_S, arithmetic_s))

    def total(self, *names):
        return sum((row for name, row in self.rows.items() if not names or name in names), Counter())

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        result = kwargs["out"] if name.endswith("mm") and "out" in kwargs else operator(*args, **kwargs)
        if not operator.is_view and not name.startswith(_FREE) and any(x.is_meta for x in _tensors(args, result)):
            self.add(_label(name), _moved(name, args, kwargs, result), _arithmetic_s(name, args))
        return result


def _tensors(*tree):
    return [leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf)]


def _bytes(*tree):
    """A broadcast dim is read once."""
    counts = ((x, [size for size, step in zip(x.shape, x.stride(), strict=True) if step]) for x in _tensors(tree))
    return sum(x.itemsize * torch.Size(sizes).numel() for x, sizes in counts)


def _label(name):
    return "GEMM" if name.endswith("mm") else "attention" if "attention" in name else name


def _moved(name, args, kwargs, result):
    if name in ("index", "embedding"):
        return 2 * _bytes(result)
    if name == "index_add_":
        return 3 * _bytes(args[3])
    if name == "_fused_adamw_":
        return _bytes(args[:4], args[0], args[2:4])
    if name.startswith("new_") or name.endswith("_like"):
        return _bytes(result)
    return _bytes(args[name in _ONLY_WRITE :], args[0] if name.endswith("_") else result)


def _arithmetic_s(name, args):
    if name.endswith("mm"):
        left, right = args[1:3] if name == "addmm" else args[:2]
        return 2 * left.numel() * right.shape[1] / (FP8_FLOPS if name == "_scaled_mm" else GEMM_FLOPS)
    if "attention" in name:
        is_backward = name.endswith("backward")
        return (1 + is_backward) * 2 * args[is_backward].numel() * args[is_backward].shape[2] / ATTENTION_FLOPS
    return 0.0


def meshwright_step(shape, micro_batch, precision):
    """With the settings that a GPU gets by default, and on the branches that it takes."""
    settings = f"train.global_batch={GLOBAL_BATCH}", f"layout.micro_batch={micro_batch}", f"train.precision={precision}"
    with patch.object(ShardedParameters, "load"):
        step = BareStep(shape, *settings, "train.compile=true", device=META)
    step.tokens, step.labels = step.tokens.to(META), step.labels.to(META)
    step = patch.multiple(torch.Tensor, is_cuda=True, item=lambda _: 0.0)(step.__call__)
    step = patch.object(attention, "choose_kernel", lambda *_: "cudnn")(step)
    return patch.dict(LOSS_CHUNK_TOKENS, cpu=LOSS_CHUNK_TOKENS["cuda"])(step)


def torchtitan_step(shape, micro_batch):
    """Its own model and loss, as its trainer runs them on one card: autocast, compiled blocks, the fused AdamW."""
    from torchtitan.components.loss import cross_entropy_loss
    from torchtitan.models.attention import ScaledDotProductAttentionWrapper
    from torchtitan.models.llama3 import Transformer
    from torchtitan_side import model_arguments

    # Autocast, the choice of attention kernel and nll_loss's autograd know no meta tensors. These do as they would.
    torch.nn.functional.cross_entropy = lambda logits, labels, **_: aten.nll_loss_forward(
        logits.log_softmax(1), labels, None, 2, -100
    )[0]
    torch.nn.Linear.forward = lambda self, x: torch.nn.functional.linear(x.bfloat16(), self.weight.bfloat16())
    ScaledDotProductAttentionWrapper.forward = lambda self, q, k, v, **_: aten._scaled_dot_product_cudnn_attention(
        q, k, v, None, True, 0.0, True
    )[0]
    arguments = model_arguments(shape.config())
    arguments.max_seq_len = shape.seq_len
    with META:
        model = Transformer(arguments)
    for name, layer in model.layers.items():
        model.layers[name] = torch.compile(layer, fullgraph=True)
    # On CUDA this norm is one fused kernel each way.
    model.norm = torch.compile(model.norm)
    loss, tokens = torch.compile(cross_entropy_loss), torch.zeros(micro_batch, shape.seq_len, dtype=int, device=META)
    weights = list(model.parameters())

    def step():
        model.zero_grad()
        for _ in range(GLOBAL_BATCH // micro_batch):
            (loss(model(tokens), tokens) / (GLOBAL_BATCH * shape.seq_len)).backward()
        grads = [weight.grad for weight in weights]
        torch._foreach_mul_(grads, torch.stack(torch._foreach_norm(grads)).norm())
        settings = {"lr": 1, "beta1": 0, "beta2": 0, "weight_decay": 0, "eps": 0, "amsgrad": False, "maximize": False}
        torch._fused_adamw_(weights, grads, weights, weights, [], [tokens.new_zeros(())] * len(weights), **settings)

    return step


def compile_every_form():
    """Of every fused function, as the tests call them: with biases, dropout, QK norm, a ring and a split vocabulary."""
    sys.path.append(str(Path(__file__).parents[1]))
    from tests.ops.calls import fused_calls

    CHOICE.reset()
    for calls in [fused_calls(dtype) for dtype in (torch.bfloat16, torch.float32)]:
        CHOICE.reset(compile=True)
        for function, arguments in calls.values():
            function(*tree_map_only(torch.Tensor, lambda x: x.to(META), arguments))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shapes", nargs="*", choices=BOTH, default=BOTH)
    parser.add_argument("--profile", action="store_true", help="print each step's kernels too")
    options = parser.parse_args()
    accounts, missed = [Account()], False
    compiler = Sm90Compiler(lambda name, moved: accounts[-1].add(name, moved))
    torch.compile = compiler.compile
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)

    def account_of(label, step):
        with accounts[-1]:
            step()
        accounts.append(account := Account())
        with account:
            step()
        accounts.append(Account())
        tokens_per_s = GLOBAL_BATCH * SHAPES[name].seq_len / account.total()["seconds"]
        print(f"{_row(f'{name}, {label}', account.total())}{tokens_per_s:10,.0f}", flush=True)
        for kernel, row in sorted(account.rows.items(), key=lambda item: -item[1]["seconds"]):
            if options.profile and row["seconds"] > 5e-4:
                print(_row(f"    {kernel}", row))
        return account

    print(f"{'MODELLED, not measured':40}{'launches':>9}{'GB':>8}{'ms':>9}{'tokens/s':>10}")
    for name in options.shapes:
        torch.compiler.reset()
        sizes = SHAPES[name], MICRO_BATCH[name]
        theirs = account_of("torchtitan, bf16", torchtitan_step(*sizes))
        bf16, fp8 = (account_of(f"Meshwright, {each}", meshwright_step(*sizes, each)) for each in ("bf16", "fp8"))
        speed_up, fp8_s = theirs.total()["seconds"] / bf16.total()["seconds"], fp8.total()["seconds"]
        # All that fp8 adds outside the GEMMs is quantizing, but for the wgrads that its kernel cannot accumulate.
        added_s, gemm_s = (fp8.total(kind)["seconds"] - bf16.total(kind)["seconds"] for kind in ("add_", "GEMM"))
        quantizing = (fp8_s - bf16.total()["seconds"] - gemm_s - added_s) / fp8_s
        print(
            f"{name}: {speed_up:.3f}x torchtitan in bf16. In fp8, quantizing is {quantizing:.1%} of the step, ", end=""
        )
        print(f"and adding up the wgrads {added_s / fp8_s:.1%}.", flush=True)
        missed |= speed_up < LEAST_SPEED_UP or quantizing >= MOST_QUANTIZING
    compile_every_form()
    print(f"{len(compiler.cubins)} kernels compiled to {sum(map(len, compiler.cubins.values()))} cubins for sm_90.")
    sys.exit(missed)


def _row(label, row):
    return f"{label:40}{row['launches']:9,}{row['bytes'] / 1e9:8.0f}{row['seconds'] * 1e3:9.1f}"


if __name__ == "__main__":
    main()
