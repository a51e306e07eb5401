"""All the watchers of a run, as one callback."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from meshwright.comm.mesh import Mesh
from meshwright.config.toml_file import read_toml
from meshwright.runlog.folder import RunFolder
from meshwright.trainer.callback import Attempt, LoopCallback
from meshwright.trainer.compatibility import data_begins_anew, training_differences
from meshwright.trainer.job import Job
from meshwright.trainer.resume import Start
from meshwright.trainer.step import Trainer
from meshwright.trainer.step_reports import StepReports
from meshwright.watch import curves
from meshwright.watch.finding import Corruption, Finding
from meshwright.watch.non_finite import explain_non_finite
from meshwright.watch.order import check_epochs, position_mismatch
from meshwright.watch.pace import WINDOW, PaceWatcher, relative_load
from meshwright.watch.replicas import ReplicaWatcher
from meshwright.watch.verdict import give_verdict

# The first step compiles, and a step's timings reach rank 0 with the next step's reports.
_UNTIMED_STEPS = 1
STEPS_TO_VERDICT = _UNTIMED_STEPS + WINDOW + 1


class Watchers(LoopCallback):
    """What needs no agreement is judged by rank 0 alone."""

    def __init__(self, job: Job, mesh: Mesh, trainer: Trainer, store: dist.Store, start: Start) -> None:
        """Before the metrics are cut back to the checkpoint."""
        self._job, self._mesh, self._trainer, self._store = job, mesh, trainer, store
        self._folder, self._first_timed_step = RunFolder(job.run_dir), start.step + _UNTIMED_STEPS + 1
        self.replicas = ReplicaWatcher(mesh, trainer.parameters.buckets, trainer.state(), store)
        self._previous: Mapping[str, Any] | None = None
        self._previous_loads: NDArray[np.float64] | None = None
        self._has_judged = False
        history, undone = self._read_history(start) if mesh.rank == 0 else ([], {})
        self._curves, self._pace = curves.CurveWatcher(history, undone), PaceWatcher(self._peers(), mesh.device.type)
        if start.saved:
            self._check_what_was_restored(
                start, history[-1] if history and not data_begins_anew(job, start.saved) else None
            )

    def before_step(self, run: Attempt) -> None:
        self._tell(check_epochs(self._job.samples, run.next_positions, run.step + 1))

    def before_reports(self, run: Attempt) -> None:
        run.checksums = self.replicas.checksums(run.step)

    def after_run(self, run: Attempt) -> None:
        if run.is_finished:
            self.replicas.check_everything(run.step)

    def after_step(self, run: Attempt) -> None:
        step, job, line, reports = run.step, self._job, run.metrics, run.reports
        if not math.isfinite(line["loss"] + line["grad_norm"]):
            what = f"loss {line['loss']} and gradient norm {line['grad_norm']}"
            raise explain_non_finite(self._mesh, self._trainer.parameters.buckets, self._store, step, what)
        self.replicas.check(reports.checksums, step)
        if self._mesh.rank > 0:
            return
        if step == 1 and job.pretrained:
            self._tell(curves.check_first_loss(line["loss"], job.source.spec.vocab, job.config.model.source or ""))
        self._tell(self._curves.see(line))
        timed, self._previous = self._previous, line
        if timed and timed["step"] >= self._first_timed_step and timed["step"] not in job.config.run.profile_steps:
            self._watch_pace(timed, reports)
        if job.mask_at is not None:
            queries = job.request.workload.tokens_per_step // self._mesh.data.size
            self._previous_loads = relative_load(job.source.spec, job.seq_len, reports.attended_pairs / queries)

    def _watch_pace(self, line: Mapping[str, Any], reports: StepReports) -> None:
        window = self._pace.add(line["step"], line["step_time_s"], reports.timings, self._previous_loads)
        if window is None:
            return
        troubles = self._pace.judge(window)
        self._tell(troubles)
        if not self._has_judged:
            self._has_judged, job = True, self._job
            mfu = line["mfu"] * line["step_time_s"] / window.step_time_s
            verdict = give_verdict(
                job.request, job.prediction, job.cautions, [t.message for t in troubles], window, mfu
            )
            if verdict.passed:
                self._folder.log_event("verdict", "info", **asdict(verdict))
            else:
                self._folder.log_event("low_mfu", "warning", **asdict(verdict))

    def _tell(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            if self._mesh.rank == 0:
                self._folder.log_event(*finding)

    def _read_history(self, start: Start) -> tuple[list[Mapping[str, Any]], dict[int, Mapping[str, Any]]]:
        if start.saved is None or data_begins_anew(self._job, start.saved):
            return [], {}
        near = range(start.step - curves.WINDOW + 1, start.step + curves.WINDOW)
        lines = [line for line in self._folder.metrics.records() if line["step"] in near]
        # With other settings, the redone steps are not meant to come out the same.
        last_attempt = read_toml(self._folder.settings) if self._folder.settings.exists() else {}
        repeats = not training_differences(self._job, last_attempt) and not training_differences(
            self._job, start.saved.settings
        )
        undone: dict[int, Mapping[str, Any]] = {
            line["step"]: line for line in lines if repeats and line["step"] > start.step
        }
        return [line for line in lines if line["step"] <= start.step], undone

    def _check_what_was_restored(self, start: Start, last_line: Mapping[str, Any] | None) -> None:
        mismatch = last_line and position_mismatch(last_line, start.step, start.position)
        if mismatch:
            self._store.set("position mismatch", mismatch)
        has_moments = torch.stack([moments.any() for moments in self._trainer.state()["exp_avg_sq"]]).any()
        ranks_with_moments = self._mesh.world.all_reduce(has_moments.float(), "resume").wait().item()
        if self._store.check(["position mismatch"]):
            raise Corruption("data_repeat", self._store.get("position mismatch").decode())
        if not ranks_with_moments:
            raise Corruption(
                "optimizer_lost", f"The optimizer's moments are all zero after resuming step {start.step}."
            )

    def _peers(self) -> list[list[int]]:
        """The sets of ranks with the same work: the same stages, and the same share of heads."""
        job, layout, peers = self._job, self._mesh.layout, defaultdict(list)
        for rank in range(layout.devices if self._mesh.rank == 0 else 0):
            costs = (
                kind.cost(job.seq_len, layout.tp, layout.coordinate(rank, "tp")) for kind in job.source.spec.layer_kinds
            )
            peers[layout.coordinate(rank, "pp"), *(cost.attention for cost in costs)].append(rank)
        return list(peers.values())
