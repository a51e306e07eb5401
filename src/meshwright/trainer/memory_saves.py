"""The loop's side of the tier in memory: a copy straight into a slot, then its checksums and its peer's copy.

No rank publishes. A step's report says whether its rank is still at the last save, and a new one begins only when none
is. So one side always holds a whole step, and the manifest is made only when that is needed.
"""

import mmap
import time
from collections.abc import Callable
from concurrent.futures import Future
from itertools import accumulate, pairwise
from typing import Any

from meshwright.checkpoint.manifest import FrozenRecord
from meshwright.checkpoint.memory.slots import Head, Receipt, slot_name
from meshwright.checkpoint.saver import in_background
from meshwright.checkpoint.shard_file import MOST_TILE_ELEMENTS, TileFile, tile_key
from meshwright.comm.group import ExchangeError
from meshwright.ops.staging import HostCopies
from meshwright.retries import excused_wait
from meshwright.storage.safetensors import TensorHeader
from meshwright.trainer.cadence import Cadence, History
from meshwright.trainer.callback import Attempt, LoopCallback
from meshwright.trainer.memory_tier import MemoryTier
from meshwright.trainer.snapshot import attempt_name, design_of, run_state, saved_parts
from meshwright.watch.replicas import ReplicaWatcher


class MemorySaves(LoopCallback):
    def __init__(
        self,
        run: Attempt,
        tier: MemoryTier,
        side: int,
        replicas: ReplicaWatcher,
        frozen: Callable[[], FrozenRecord | None],
    ) -> None:
        """`side` is the one that does not hold the step that this attempt began with."""
        self._tier, self._side, self._frozen, self._attempt = tier, side, frozen, attempt_name(run.context.store)
        self._mesh, settings, parts = run.mesh, run.job.config.checkpoint, saved_parts(run.trainer)
        self._sources, self._before_update = [part.values for part in parts], run.trainer.before_update
        # Tiles of whole rows lie in the file as they do in a bucket, so a device can copy into it.
        tiles = {
            tile_key(part.kind, name, band): TensorHeader(band.shape)
            for part in parts
            for name, box, _ in part.pieces
            for band in box.bands(MOST_TILE_ELEMENTS)
        }
        self._file = TileFile(tiles)
        self._edges = list(accumulate((tile.size for tile in tiles.values()), initial=self._file.header_bytes))
        self._copies: dict[int, HostCopies] = {}
        self._replicas, self._design = replicas, design_of(run.job)
        self._is_every_step, self._cadence = settings.memory is True, None
        if run.mesh.rank == 0 and not self._is_every_step:
            own = settings.model_copy(update={"every": "auto", "cost": None})
            self._cadence = Cadence(own, run.mesh.world.size, History.of(run.folder), time.monotonic())
        self._running: Future[float] | None = None
        self._lines: list[dict[str, Any]] = []
        self._awaits_milestone = False

    def before_reports(self, run: Attempt) -> None:
        if self._running and (self._is_every_step or self._running.done()):
            with excused_wait():
                flush_s, self._running = self._running.result(), None
            if self._cadence:
                self._cadence.save_ended(flush_s, failed=False)
                if news := self._cadence.news("Saving to memory"):
                    run.folder.log_event("memory_interval", "info", news, interval_s=self._cadence.interval_s())
        if self._is_every_step:
            # In place of the watchers' sample, which spares each save an exchange of its own.
            run.checksums = self._replicas.checksums(None)
        is_due = self._cadence.is_due(run.step, time.monotonic()) if self._cadence else self._is_every_step
        run.own_report = run.own_report._replace(wants_memory_save=is_due, is_saving_to_memory=bool(self._running))

    def after_step(self, run: Attempt) -> None:
        report = run.reports.combined
        if self._cadence:
            self._cadence.step_done(run.metrics["step_time_s"], run.metrics.get("global_batch"))
        if run.mesh.rank == 0:
            self._lines = [*self._lines, run.metrics][-1 - run.folder.metrics.unwritten :]
        # A restart from beyond a milestone that storage does not have yet would never save it.
        is_milestone = run.job.config.checkpoint.is_milestone(run.step)
        self._awaits_milestone = is_milestone or (self._awaits_milestone and bool(report.is_saving))
        # Nor would one from the last step, and one from a step that asked to stop would go on.
        is_held = self._awaits_milestone or run.is_finished or run.is_stopping
        if report.wants_memory_save and not (report.is_saving_to_memory or is_held):
            self._save(run)

    def after_run(self, run: Attempt) -> None:
        if self._running:
            self._running.result()

    def _save(self, run: Attempt) -> None:
        began, side, rank, head = time.perf_counter(), self._side, self._mesh.rank, None
        # A restart would hand one replica's fault to all, and nothing would show it again.
        if not self._is_every_step:
            self._replicas.check_everything(run.step)
        if rank == 0:
            state = run_state(run.job, run.trainer, run.stream, run.step, run.metrics["loss"])
            head = Head(state=state, design=self._design, frozen=self._frozen(), lines=self._lines)
        if is_first := side not in self._copies:
            # Taking and pinning pages is slow, and all ranks do it at the same step.
            with run.between_steps():
                self._make_room(side)
                self._mesh.barrier()
        pages = self._tier.slots.pages(slot_name(rank, side), self._file.size)
        began = time.perf_counter() if is_first else began
        self._copies[side].start()
        step, self._side = run.step, 1 - side
        self._running = in_background("memory tier", lambda: self._complete(pages, step, side, head))
        if self._cadence:
            self._cadence.save_began(time.perf_counter() - began, time.monotonic())

    def _make_room(self, side: int) -> None:
        """On that side, and of what other ranks have left here, if this node had other ranks before."""
        tier, ranks = self._tier, range(self._mesh.world.size)
        if tier.is_first_on_node:
            kept = {slot_name(rank, side) for rank in ranks if tier.is_here(rank) or tier.is_here(tier.peers[rank])}
            others = {receipt.slot for receipt in tier.slots.inventory().receipts if receipt.side != side}
            tier.slots.keep_only(kept | others)
        pages = tier.slots.pages(slot_name(self._mesh.rank, side), self._file.size)
        self._copies[side] = HostCopies(self._sources, self._mesh.device, pages, self._file.header_bytes)
        self._before_update.append(self._copies[side].before_sources_change)

    def _complete(self, pages: mmap.mmap, step: int, side: int, head: Head | None) -> float:
        """Returns the seconds that it took."""
        began, rank, content = time.perf_counter(), self._mesh.rank, memoryview(pages)
        self._copies[side].wait()
        header = self._file.header(content[start:end] for start, end in pairwise(self._edges))
        content[: len(header)] = header
        place = {"shard": rank, "shards": self._mesh.world.size, "side": side}
        file = self._file.record(f"rank-{rank:05d}.safetensors", header)
        receipt = Receipt(step=step, attempt=self._attempt, file=file, head=head, **place)  # type: ignore[arg-type]
        self._tier.slots.commit(receipt)
        if (peer := self._tier.peers[rank]) is not None:
            try:
                self._tier.peer(peer).put(receipt, pages)
            except OSError as error:
                where = f"rank {peer} on {self._tier.hosts[peer]}"
                raise ExchangeError(f"Its copy in memory did not reach {where}: {error}") from error
        return time.perf_counter() - began
