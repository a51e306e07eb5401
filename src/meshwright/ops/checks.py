"""Kernels against plain torch. One that fails or disagrees is rejected, and the next takes its place."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from meshwright.ops import cpu_gemm, grouped_gemm
from meshwright.ops.attention import KERNEL_NAMES, attend, attend_backward, kernel_for
from meshwright.ops.choice import CHOICE, COMPILER
from meshwright.ops.fp8 import SCALED_MM, Fp8Gemm
from meshwright.ops.gemm import FP32_WGRAD, PLAIN, Gemm
from meshwright.ops.grouped_gemm import Groups
from meshwright.ops.loss import cross_entropy_in_place, logit_summary, logits_to_gradient
from meshwright.ops.packed import PACKED_FLASH, Packing, attend_packed, attend_packed_backward, takes_flash
from meshwright.ops.update import StepScalars, adamw_pass

_LOSS_ROWS = 16
# Relative and by norm. They are set from the CPU's kernels, and have not been tried on a card.
_TOLERANCE = {torch.float32: 2e-4, torch.bfloat16: 2e-2}


class KernelChecks:
    """The checks of one attempt. Those of attention and GEMMs return the name of the kernel that is left in use."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self._generator = torch.Generator().manual_seed(0)
        self._signatures: set[str] = set()
        self.compiled: set[str] = set()
        """The compiled functions that have passed."""

    def attention(self, queries: int, keys: int, heads: tuple[int, int, int], causal: bool) -> str:
        """`heads` are the counts of query and KV heads, and their size."""
        dout, q, k, v = self._attention_inputs(queries, keys, heads)

        def both_passes() -> Any:
            out, lse = attend(q, k, v, causal)
            return out, lse, attend_backward(dout, q, k, v, out, lse, causal)

        return self._settle(lambda: KERNEL_NAMES[kernel_for(q, k, causal)], KERNEL_NAMES["plain"], both_passes)

    def packed_attention(self, tokens: int, heads: tuple[int, int, int]) -> str:
        dout, q, k, v = (x[0] for x in self._attention_inputs(tokens + 8, tokens + 8, heads))
        packing, last = Packing.of_documents([1, 7, tokens], self._device), "a call for each document"

        def both_passes() -> Any:
            out, lse = attend_packed(q, k, v, packing, True)
            return out, lse, attend_packed_backward(dout, q, k, v, out, lse, packing, True)

        return self._settle(lambda: PACKED_FLASH if takes_flash(q, k) else last, last, both_passes)

    def gemms(self, tokens: int, inputs: int, outputs: int) -> str:
        def chosen() -> str:
            if self._device.type == "cpu":
                return cpu_gemm.kernel_for(self._dtype) or last
            return FP32_WGRAD if self._dtype != torch.float32 and CHOICE.allows(FP32_WGRAD) else last

        last = "torch.mm"
        return self._settle(chosen, last, self._three_gemms(PLAIN, tokens, inputs, outputs))

    def grouped_gemms(self, inputs: int, outputs: int) -> str:
        """With an expert that has no row, and sizes that align with nothing."""
        groups = Groups.of([13, 0, 130, 1], self._device)
        x, weights, dy = self._normal((144, inputs), (4, outputs, inputs), (144, outputs))

        def three_gemms() -> Any:
            grad = torch.zeros_like(weights, dtype=torch.float32)
            grouped_gemm.grouped_wgrad(grad, dy, x, groups)
            return grouped_gemm.grouped_mm(x, weights.mT, groups), grouped_gemm.grouped_mm(dy, weights, groups), grad

        return self._settle(lambda: grouped_gemm.kernel_for(x, outputs), grouped_gemm.GEMM_LOOP, three_gemms)

    def fp8_gemms(self, tokens: int, inputs: int, outputs: int) -> str:
        last, work = "torch.mm on widened fp8", self._three_gemms(Fp8Gemm(), tokens, inputs, outputs)
        return self._settle(lambda: SCALED_MM if CHOICE.allows(SCALED_MM) else last, last, work)

    def loss(self, vocab: int, padding: int, is_split: bool) -> None:
        """For use while `compare_compiled` intercepts. A new model's probabilities are too small to show an error."""
        logits = 5 * self._normal((_LOSS_ROWS, vocab + padding))[0]
        labels = torch.arange(_LOSS_ROWS, device=self._device)
        weights = torch.ones_like(labels, dtype=torch.float32)
        lse = logit_summary(logits, labels, vocab)[0]
        if is_split:
            logits_to_gradient(logits, labels, vocab, lse, weights)
        else:
            cross_entropy_in_place(logits, labels, vocab, weights)

    def one_pass_update(self) -> None:
        """Likewise. The step is large, so that an error in it shows."""
        master, grad, first, second = (x.float() for x in self._normal(*[(4096,)] * 4))
        weights = None if self._dtype == torch.float32 else master.to(self._dtype)
        numbers = (torch.tensor(value, device=self._device) for value in (0.5, 0.19, 0.0975, 1.5, False))
        adamw_pass(master, grad, (first, second.square() + 1), weights, StepScalars(*numbers), (0.9, 0.95), 1e-8, 0.1)

    def compare_compiled(self, name: str, plain: Callable[..., Any], compiled: Callable[..., Any]) -> Any:
        """An interceptor of fused functions. It checks the first call with each kind and shape of arguments."""

        def call(*args: Any) -> Any:
            signature = f"{name} {tree_map_only(Tensor, lambda x: (x.shape, x.dtype), args)}"
            if signature in self._signatures:
                return compiled(*args)
            self._signatures.add(signature)
            # Some overwrite their arguments, so those are compared too.
            copies = tree_map_only(Tensor, torch.clone, args)
            with CHOICE.only_plain_torch():
                expected = plain(*copies)
            if outcome := self._if_right(name, lambda: (compiled(*args), args), (expected, copies)):
                self.compiled.add(name)
                return outcome[0]
            if not self.compiled and CHOICE.rejected[name].startswith("failed"):
                # With nothing built yet, the fault is the toolchain's, such as a missing Triton or Python.h.
                CHOICE.rejected[COMPILER] = CHOICE.rejected.pop(name)
            for argument, copy in zip(_tensors(args), _tensors(copies), strict=True):
                argument.copy_(copy)
            return expected

        return call

    def _settle(self, chosen: Callable[[], str], last: str, work: Callable[[], Any]) -> str:
        """`work` runs on the kernel that `chosen` names. The `last` in line needs no check."""
        if chosen() == last:
            return last
        with CHOICE.only_plain_torch():
            expected = work()
        while (name := chosen()) != last and not self._if_right(name, work, expected):
            pass
        return name

    def _if_right(self, name: str, work: Callable[[], Any], expected: Any) -> Any:
        """The results of `work`, or None once the kernel is rejected."""
        try:
            results = work()
            error = max(map(_relative_error, _tensors(results), _tensors(expected)))
        except torch.OutOfMemoryError:
            raise
        except Exception as failure:
            reason = next(iter(str(failure).strip().splitlines()), "")
            CHOICE.rejected[name] = f"failed with {type(failure).__name__}: {reason}"
            return None
        if error > _TOLERANCE[self._dtype]:
            CHOICE.rejected[name] = f"differs from plain torch by {error:.1e} of its result"
        return results if CHOICE.allows(name) else None

    def _three_gemms(self, gemm: Gemm, tokens: int, inputs: int, outputs: int) -> Callable[[], Any]:
        x, weight, dy = self._normal((tokens, inputs), (outputs, inputs), (tokens, outputs))
        return partial(_three_gemms, gemm, x, weight, dy)

    def _attention_inputs(self, queries: int, keys: int, heads: tuple[int, int, int]) -> list[Tensor]:
        return self._normal(*[(1, queries, heads[0], heads[2])] * 2, *[(1, keys, heads[1], heads[2])] * 2)

    def _normal(self, *shapes: tuple[int, ...]) -> list[Tensor]:
        return [torch.randn(shape, generator=self._generator).to(self._device, self._dtype) for shape in shapes]


def _three_gemms(gemm: Gemm, x: Tensor, weight: Tensor, dy: Tensor) -> Any:
    grad = torch.zeros_like(weight, dtype=torch.float32)
    for is_zero in (True, False):
        gemm.wgrad(grad, dy, x, is_zero=is_zero)
    return gemm.fprop(x, weight), gemm.dgrad(dy, weight), grad


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    """Infinite where only one of the two is finite."""
    actual, expected = actual.float(), expected.float()
    is_finite = expected.isfinite()
    if actual.shape != expected.shape or not torch.equal(actual.isfinite(), is_finite):
        return torch.inf
    distance, size = (x.where(is_finite, 0).norm().item() for x in (actual - expected, expected))
    return float(distance / max(size, 1e-30))
