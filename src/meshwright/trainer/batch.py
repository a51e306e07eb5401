"""One rank's share of a step's batch."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from meshwright.comm.mesh import Mesh
from meshwright.data.corpus import OutsideVocabulary
from meshwright.data.read.shards import Stamp
from meshwright.data.sample.mixture import Mixture
from meshwright.data.sample.rows import Rows, starts_after
from meshwright.data.sample.samples import digest
from meshwright.data.sample.stream import Stream
from meshwright.errors import InputError, MeshwrightError
from meshwright.ops.device import to_device
from meshwright.parallel.block import MicroBatch
from meshwright.parallel.masks import DocumentFinder
from meshwright.parallel.vocabulary import IGNORED
from meshwright.spec.params import even_share
from meshwright.spec.partition import zigzag_positions
from meshwright.storage.files import Place

_LOOKS_A_STEP = 4
_REMOTE_STEPS_AHEAD = 8


@dataclass(frozen=True)
class Batch:
    step: int
    micro_batches: Sequence[MicroBatch]
    global_tokens: int
    """The labels that count, over all ranks."""
    global_positions: int | None = None
    """With conversations: the tokens that the model runs on, over all ranks, prompts and padding included."""

    @property
    def attended_pairs(self) -> int:
        """On this rank, under the document mask or between packed conversations. Otherwise it is 0."""
        return sum(batch.documents.attended_pairs for batch in self.micro_batches if batch.documents)


class BatchReader:
    """It reads each step's batch in a thread, while the step before runs. A failure shows when its batch is due.

    From an object store it reads several steps' at once, so that a read may take as long as they do.
    """

    def __init__(
        self,
        mesh: Mesh,
        stream: Stream,
        mask_at: int | None,
        last_step: int,
        watched: Sequence[tuple[Place, Stamp]] = (),
    ) -> None:
        """A few of the `watched` files are looked at with each batch, to notice a change in one that is seldom read."""
        self._mesh, self._stream, self._mask_at, self._last_step = mesh, stream, mask_at, last_step
        is_remote = any(source.corpus.shards[0].is_remote for source in stream.samples.sources)
        self._watched, self._looks = watched, min(len(watched), 1 if is_remote else _LOOKS_A_STEP)
        self._depth = _REMOTE_STEPS_AHEAD if is_remote else 1
        self._threads = ThreadPoolExecutor(self._depth, "batch-reader", initializer=self._settle_in)
        self._ahead: dict[int, Future[tuple[Batch, int]]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self._threads.shutdown(wait=error is None, cancel_futures=True)

    def read(self, step: int) -> tuple[Batch, int]:
        """As `read_batch`."""
        self._read_ahead(range(step, max(step, min(step + self._depth - 1, self._last_step)) + 1))
        result = self._ahead[step].result()
        self._read_ahead(range(step + 1, min(step + self._depth, self._last_step) + 1))
        return result

    def trouble_ahead(self) -> str | None:
        """Waits for the next batch, and says why the data cannot give it, while this step can still be saved."""
        error = self._ahead[min(self._ahead)].exception() if self._ahead else None
        return str(error) if isinstance(error, MeshwrightError) else None

    def _read_ahead(self, steps: range) -> None:
        self._ahead = {step: self._ahead.get(step) or self._threads.submit(self._read, step) for step in steps}

    def _read(self, step: int) -> tuple[Batch, int]:
        for number in range(step * self._looks, (step + 1) * self._looks):
            path, stamp = self._watched[number % len(self._watched)]
            stamp.check(path)
        try:
            return read_batch(self._mesh, self._stream.samples, self._stream.positions(step), step, self._mask_at)
        except OutsideVocabulary as error:
            raise InputError(f"{error} Or add {self._stream.batch_number(step)} to data.skip_steps.") from None

    def _settle_in(self) -> None:
        # A new thread begins on the first card, and pinning memory would open a context there.
        if self._mesh.device.type == "cuda":
            torch.cuda.set_device(self._mesh.device)


def read_batch(
    mesh: Mesh, samples: Mixture, positions: range, step: int, mask_at: int | None = None
) -> tuple[Batch, int]:
    """This rank's rows of the global batch at `positions` of the training stream, and their digest."""
    rows = even_share(len(positions), mesh.layout.dp, mesh.dp_index)
    own = samples.read_rows(positions[rows.start : rows.stop], mask_at)
    run_on = len(positions) * samples.seq_len if samples.has_conversations else None
    batch = Batch(step, cut_rows(mesh, own, rows, step), samples.counted_tokens(positions), run_on)
    return batch, digest(own.tokens, rows.start)


def cut_rows(mesh: Mesh, samples: Rows, rows: range, step: int | None) -> list[MicroBatch]:
    """As `cut_micro_batches`."""
    tokens, labels = samples.tokens[:, :-1], np.where(samples.counted, samples.tokens, IGNORED)[:, 1:]
    starts = None if samples.starts is None else samples.starts[:, :-1]
    return cut_micro_batches(mesh, torch.from_numpy(tokens), torch.from_numpy(labels), rows, step, starts=starts)


def cut_micro_batches(
    mesh: Mesh,
    tokens: Tensor,
    labels: Tensor,
    rows: range,
    step: int | None,
    mask_at: int | None = None,
    starts: NDArray[np.bool_] | None = None,
) -> list[MicroBatch]:
    """`tokens` and `labels` are [sequences, seq_len] on the host, and are those `rows` of the global batch.

    `mask_at` is the token that ends a document, where attention is to stop there. Or `starts`, in the shape of
    `tokens`, marks those at which attention restarts.
    """
    seq_len, size = tokens.shape[1], mesh.layout.micro_batch
    positions = torch.tensor(zigzag_positions(seq_len, mesh.cp.size, mesh.cp.index))
    own_tokens, own_labels = to_device(torch.stack([tokens, labels])[:, :, positions], mesh.device)
    starts = starts if mask_at is None else starts_after(tokens.numpy(), mask_at)
    finder = None if starts is None else DocumentFinder(seq_len, mesh.cp, mesh.device)
    micro_batches = []
    for share in (slice(start, start + size) for start in range(0, len(rows), size)):
        documents = finder.find(starts[share]) if finder and starts is not None else None
        ids = own_tokens[share].flatten(), own_labels[share].flatten()
        micro_batches.append(MicroBatch(*ids, seq_len, rows[share], step, documents))
    return micro_batches
