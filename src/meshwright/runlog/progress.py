"""Progress on standard error: a live bar on a terminal, and occasional lines in a log."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from meshwright.notices import tell

_LINE_EVERY_S = 5.0
_LINE_BAR_WIDTH = 20


@contextmanager
def progress_display(steps: int, visible: bool) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    columns = (TextColumn("step"), MofNCompleteColumn(), BarColumn(), TextColumn("{task.description}"))
    bar = Progress(*columns, TimeRemainingColumn(), console=console, refresh_per_second=2, redirect_stdout=False)
    task = bar.add_task("", total=steps)
    next_line_at, validated = 0.0, ""

    def show(metrics: Mapping[str, Any]) -> None:
        nonlocal next_line_at, validated
        step = metrics["step"]
        summary = f"loss {metrics['loss']:.4f}  {metrics['tokens_per_s']:,.0f} tokens/s  MFU {metrics['mfu']:.1%}"
        if is_new := "val_loss" in metrics:
            validated = f"  val loss {metrics['val_loss']:.4f}"
            summary += f"{validated}  perplexity {metrics['val_perplexity']:.5g}"
        bar.update(task, completed=step, description=summary if is_new else summary + validated)
        if not console.is_terminal and (time.monotonic() >= next_line_at or step == steps or is_new):
            next_line_at = time.monotonic() + _LINE_EVERY_S
            tell(f"step {step}/{steps} [{'#' * (_LINE_BAR_WIDTH * step // steps):.<{_LINE_BAR_WIDTH}}] {summary}")

    if visible and console.is_terminal:
        with bar:
            yield show
    else:
        yield show
