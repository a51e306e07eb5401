"""The ranks of a job, as a command sees them: alike whether this process starts them or is one of them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Protocol

from meshwright.cluster.file import load_cluster
from meshwright.cluster.hardware import Cluster
from meshwright.config.settings import RunConfig
from meshwright.launch.forkserver import rank_server
from meshwright.launch.seat import seat_from_environment

if TYPE_CHECKING:
    from meshwright.launch.failure import Failure
    from meshwright.trainer.callback import RankContext


class Ranks(Protocol):
    count: int
    cluster: Cluster
    launcher_ranks: list[int]
    """On the leader: for each rank of the mesh, the number that the launcher gave it."""
    is_leader: bool
    """The one process that claims folders and prints results."""

    def decide(self, question: Callable[[], bool]) -> bool:
        """The leader's answer, in every process."""

    def agree_on(self, what: str, value: str) -> None:
        """Refuse a job whose processes differ in `value`."""

    def run(
        self,
        work: "Callable[[RankContext], str | None]",
        record: "Callable[[Failure], None] | None" = None,
        restarts: "Callable[[Failure], Failure | None] | None" = None,
    ) -> str:
        """Run `work` on every rank. On the leader, it returns rank 0's result.

        `record` hears of each failure once. Where restarts are ours, `restarts` returns the failure to end with, or
        None for another attempt.
        """


@contextmanager
def open_ranks(config: RunConfig, nproc: int | None, cpu_default: int = 1) -> Iterator[Ranks]:
    described = load_cluster(config.run.cluster) if config.run.cluster else None
    if seat := seat_from_environment():
        from meshwright.launch.external import seated_ranks

        with seated_ranks(config, nproc, described, seat) as ranks:
            yield ranks
    else:
        # The server imports torch while this process does.
        with rank_server("meshwright.launch.local", "meshwright.launch.training") as context:
            from meshwright.launch.local import LocalLauncher

            yield LocalLauncher(config, nproc, cpu_default, described, context)
