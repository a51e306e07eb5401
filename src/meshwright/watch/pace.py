"""Who and what holds the run back: a straggler, a starved loader, or a sag against the run's own earlier speed."""

from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from meshwright.config.units import format_duration
from meshwright.spec.model import ModelSpec
from meshwright.watch.finding import Finding, name_ranks
from meshwright.watch.timings import Timings

WINDOW = 8
COLUMN = {name: index for index, name in enumerate(Timings._fields)}
_STRAGGLER_FACTOR = {"cuda": 1.15, "cpu": 1.6}
_SAG_FACTOR = {"cuda": 1.15, "cpu": 1.6}
_STARVED_SHARE = 0.1
# Less than this is the host's jitter.
_SMALLEST_LOSS_S = 0.02
CROWDED_SHARE = 0.1
"""Of a step spent without a core, beyond which CPU timings tell of the machine and not of the job."""


class Window:
    """The medians of a few consecutive steps."""

    def __init__(
        self,
        last_step: int,
        step_times_s: Sequence[float],
        tables: Sequence[NDArray[np.float64]],
        loads: Sequence[NDArray[np.float64]] = (),
        batches: Sequence[int] = (1,),
    ) -> None:
        self.steps = f"steps {last_step - len(tables) + 1} to {last_step}"
        self.step_time_s = float(np.median(step_times_s))
        self.by_step = np.stack(tables)
        self.by_rank: NDArray[np.float64] = np.median(self.by_step, axis=0)
        self.loads = np.stack(loads) if loads else np.ones(self.by_step.shape[:2])
        """By step and rank: the most that documents and routing make of the work. 1 is with no mask and even load."""
        self.load = float(np.median(self.loads.max(axis=1)))
        self.batch, self.has_one_size = float(np.median(batches)), len(set(batches)) == 1

    def mean(self, part: str) -> float:
        return float(self.by_rank[:, COLUMN[part]].mean())

    @property
    def is_crowded(self) -> bool:
        return float(self.by_rank[:, COLUMN["preempted"]].max()) > CROWDED_SHARE * self.step_time_s


class PaceWatcher:
    """Each trouble is told when it begins, and again only after it has ended."""

    def __init__(self, peers: Sequence[Sequence[int]], device_type: str) -> None:
        """`peers` are the sets of ranks that have the same work."""
        self._peers, self._device_type = [np.array(ranks) for ranks in peers if len(ranks) > 1], device_type
        self._recent: deque[tuple[float, NDArray[np.float64], int]] = deque()
        self._loads: list[NDArray[np.float64]] = []
        self._baseline: Window | None = None
        self._windows = 0
        self._troubles: set[str] = set()

    def add(
        self,
        step: int,
        step_time_s: float,
        timings: NDArray[np.float64],
        loads: NDArray[np.float64] | None = None,
        batch: int = 1,
    ) -> Window | None:
        """`timings` has a row of `Timings` for each rank. Every few steps it completes a window."""
        self._recent.append((step_time_s, timings, batch))
        if loads is not None:
            self._loads.append(loads)
        if len(self._recent) < WINDOW:
            return None
        times_s, tables, batches = zip(*self._recent, strict=True)
        window = Window(step, times_s, tables, self._loads, batches)
        self._recent.clear()
        self._loads.clear()
        return window

    def judge(self, window: Window) -> list[Finding]:
        # The first window overlaps the first save, so the second may take its place.
        self._windows += 1
        if self._baseline is None or (self._windows == 2 and window.step_time_s < self._baseline.step_time_s):
            self._baseline = window
        findings = [*self._stragglers(window), *self._starved_loader(window)]
        findings = findings or list(self._sag(window, self._baseline))
        # Part of a step does not grow with the batch, so the smaller batch would excuse too much from here on.
        if window.batch > self._baseline.batch and not findings:
            self._baseline = window
        new = [finding for finding in findings if finding.kind not in self._troubles]
        self._troubles = {finding.kind for finding in findings}
        return new

    def _stragglers(self, window: Window) -> Iterator[Finding]:
        slow: dict[int, tuple[float, float]] = {}
        for ranks in self._peers:
            own = window.by_step[:, ranks, COLUMN["own"]]
            # The lower median, so that of two ranks the faster is the yardstick.
            yardstick, loads = np.argsort(own, axis=1)[:, [(len(ranks) - 1) // 2]], window.loads[:, ranks]
            usual = np.take_along_axis(own, yardstick, axis=1)
            fair = usual * np.maximum(1, loads / np.take_along_axis(loads, yardstick, axis=1))
            lagging = (own > _STRAGGLER_FACTOR[self._device_type] * fair) & (own > fair + _SMALLEST_LOSS_S)
            for index in np.flatnonzero(lagging.sum(axis=0) >= WINDOW - 1):
                slow[int(ranks[index])] = float(np.median(own[:, index])), float(np.median(usual))
        if slow:
            own_s, usual_s = max(slow.values())
            yield Finding(
                "straggler",
                "warning",
                f"In {window.steps}, {name_ranks(sorted(slow))} took {format_duration(own_s)}, not counting waits, for "
                f"work that others do in {format_duration(usual_s)}. Check that device's clock, or replace its node.",
            )

    def _starved_loader(self, window: Window) -> Iterator[Finding]:
        waits_s = window.by_rank[:, COLUMN["data"]]
        starved = np.flatnonzero(waits_s > max(_SMALLEST_LOSS_S, _STARVED_SHARE * window.step_time_s))
        if len(starved):
            yield Finding(
                "slow_loader",
                "warning",
                f"In {window.steps}, {name_ranks(starved.tolist())} waited {format_duration(waits_s.max())} of each "
                f"{format_duration(window.step_time_s)} for data. Move the data and its cache to faster storage.",
            )

    def _sag(self, window: Window, baseline: Window) -> Iterator[Finding]:
        grown = window.batch / baseline.batch
        lost_s = window.step_time_s - grown * baseline.step_time_s
        fair_s = grown * baseline.step_time_s * max(1, window.load / baseline.load)
        if lost_s < _SMALLEST_LOSS_S or window.step_time_s < _SAG_FACTOR[self._device_type] * fair_s:
            return
        message = (
            f"In {window.steps} a step took {format_duration(window.step_time_s)}, against "
            f"{format_duration(baseline.step_time_s)} in {baseline.steps}"
            + ("." if grown == 1 else f", and the batch is only {grown:.3g} times as large.")
        )
        parts = ("own", "tp", "cp", "pp", "dp", "ep", "world")
        growth_s = {part: window.mean(part) - grown * baseline.mean(part) for part in parts}
        preempted_s = (window.mean("preempted") - grown * baseline.mean("preempted")) * len(window.by_rank)
        if preempted_s > lost_s / 4 or (window.is_crowded and growth_s["own"] < lost_s / 2):
            yield Finding("crowded", "info", f"{message} Other processes are taking the cores.")
            return
        part = max(growth_s, key=lambda part: growth_s[part])
        what = {"own": "computing", "world": "waiting for the slowest rank"}.get(part, f"waiting for {part} traffic")
        yield Finding("slowdown", "warning", f"{message} Most of the rise is in {what}.")


# What a FLOP of attention costs on an H100 against one of a matrix product, rounded so as to excuse too much.
_VARIABLE_LENGTH_COST, _DENSE_COST = 3.0, 1.5


def relative_load(model: ModelSpec, seq_len: int, keys_per_query: NDArray[np.float64]) -> NDArray[np.float64]:
    """The most that the layers should take, against their time without the mask."""
    layers = [(kind.cost(seq_len, 1, 0), count) for kind, count in model.layer_kinds.items()]
    matrices = sum(count * layer.matmul_macs for layer, count in layers)
    per_key = sum(2 * count * each.heads * each.head_dim for layer, count in layers for each in layer.attention)
    unmasked = matrices + _DENSE_COST * per_key * seq_len / 2
    return (matrices + _VARIABLE_LENGTH_COST * per_key * keys_per_query) / unmasked
