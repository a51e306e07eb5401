"""The loss on held-out samples. It reads the weights and changes nothing that training sees."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch

from meshwright.config.files import absolute
from meshwright.data.corpus import Corpus
from meshwright.data.sample.mixture import Mixture
from meshwright.data.sample.rows import Rows
from meshwright.data.sample.samples import Samples
from meshwright.ops.device import to_device
from meshwright.parallel.block import MicroBatch
from meshwright.retries import retried
from meshwright.runlog.folder import RunFolder
from meshwright.trainer.batch import cut_rows
from meshwright.trainer.callback import Attempt, LoopCallback
from meshwright.trainer.validation_plan import plan_validation
from meshwright.watch.finding import Severity

GRACE_S = 10.0
"""How long a validation may hold up the save that a stop signal asks for."""
# Its exponential is near the largest float.
_LARGEST_LOSS = 700


@retried
def _names_in(folder: RunFolder) -> set[str]:
    return {name for line in folder.lineage() for name in line.get("val_loss_by_source", ())}


def _name_of(corpus: Corpus, earlier: Collection[str]) -> str:
    """Its path as it was first typed. run.toml has made it absolute since, and its curve is to go on."""
    return min((name for name in earlier if absolute(name) == corpus.path), default=corpus.source)


class Validator(LoopCallback):
    def __init__(self, run: Attempt, samples: Mixture) -> None:
        self._job, self._mesh, self._trainer = run.job, run.mesh, run.trainer
        self._watchdog, self._folder = run.context.watchdog, run.folder
        self.plan = plan_validation(run.job.config, samples.per_epoch)
        self._counts = dict(zip(samples.sources, samples.counts(self.plan.samples), strict=True))
        self._counted = {source: source.counted_tokens(range(count)) for source, count in self._counts.items()}
        earlier = _names_in(self._folder) if self._mesh.rank == 0 else set()
        self._names = {source: _name_of(source.corpus, earlier) for source in samples.sources}
        if run.step < self.plan.last_step:
            self._tell("info", str(self.plan))
            for name in (self._names[source] for source, count in self._counts.items() if not count):
                self._tell("warning", f"No sample of {name} is validated. Raise train.validation_samples.")
        elif self._mesh.rank == 0 and not any("val_loss" in line for line in self._folder.metrics.records()):
            self._tell("warning", "No step is left to train, so nothing is validated. Raise train.steps.")

    def after_step(self, run: Attempt) -> None:
        if self.plan.is_due(run.step):
            with run.between_steps():
                run.metrics = run.metrics | self.measure(run.step, run.context.stop_request.is_set)

    def measure(self, step: int, wants_stop: Callable[[], bool]) -> dict[str, Any]:
        """What to add to the step's metrics. It goes a global batch at a time, so it needs no more memory than that."""
        began, batch, counts = time.perf_counter(), self._job.config.train.global_batch, self._counts
        rounds = [
            (source, range(count)[at : at + batch]) for source, count in counts.items() for at in range(0, count, batch)
        ]
        sums: dict[Samples, float] = defaultdict(float)
        for number, (source, positions) in enumerate(rounds, 1):
            is_late = step < self.plan.last_step and wants_stop() and time.perf_counter() - began > GRACE_S
            # Each round counts as progress, so the whole may take any time.
            with self._watchdog.extended_timeout():
                round_sum, late_ranks = self._round(source, positions, is_late)
            sums[source] += round_sum
            if late_ranks and number < len(rounds):
                self._tell("warning", f"The validation of step {step} was given up, to save and stop in time.")
                return {}
        # Else the next step would find its weights gathered, and look faster than it is.
        for bucket in self._trainer.parameters.trained:
            bucket.weights_changed()
        loss, spent = sum(sums.values()) / sum(self._counted.values()), {"val_time_s": time.perf_counter() - began}
        if not loss < _LARGEST_LOSS:
            self._tell("warning", f"The validation loss of step {step} is {loss:.4g}. Lower optimizer.lr.")
            return spent
        by_source = {self._names[source]: total / self._counted[source] for source, total in sums.items()}
        return {"val_loss": loss, "val_perplexity": math.exp(loss), "val_loss_by_source": by_source} | spent

    def _round(self, source: Samples, positions: range, is_late: bool) -> list[float]:
        mesh = self._mesh
        # The ranks of a tensor group all hold the same sum, so one speaks for them.
        loss_sum = self._trainer.pipeline.evaluate(self._micro_batches(source, positions)) * (mesh.tp.index == 0)
        vote = to_device(torch.tensor(is_late, dtype=torch.float64), mesh.device)
        return mesh.world.all_reduce(torch.stack([loss_sum, vote]), "validation").wait().tolist()

    def _micro_batches(self, source: Samples, positions: range) -> list[MicroBatch]:
        """ZeRO-3 needs as many on every rank, and compiled kernels need them full. Rows that do not count fill up."""
        layout = self._mesh.layout
        rows = math.ceil(len(positions) / (layout.dp * layout.micro_batch)) * layout.micro_batch
        own = positions[self._mesh.dp_index * rows :][:rows]
        read = source.read_rows(own or positions[:1], self._job.mask_at)
        order = np.arange(rows) % len(read.tokens)
        counted = read.counted[order] & (np.arange(rows) < len(own))[:, None]
        filled = Rows(read.tokens[order], counted, None if read.starts is None else read.starts[order])
        return cut_rows(self._mesh, filled, range(rows), None)

    def _tell(self, severity: Severity, message: str) -> None:
        if self._mesh.rank == 0:
            self._folder.log_event("validation", severity, message)
