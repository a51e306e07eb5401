"""Whether a failed attempt is followed by another."""

from collections.abc import Callable

from meshwright.launch.failure import Failure

DEFAULT_MAX_RESTARTS = 5


class RestartPolicy:
    """The limit counts restarts that bring no new checkpoint, so a long run may fail any number of times."""

    def __init__(self, max_restarts: int, newest_checkpoint: Callable[[], int]) -> None:
        self._max_restarts, self._newest_checkpoint = max_restarts, newest_checkpoint
        self._step = newest_checkpoint()
        self._fruitless: list[Failure] = []

    def refusal(self, failure: Failure) -> Failure | None:
        """The failure to end with, or None to restart."""
        if (step := self._newest_checkpoint()) > self._step:
            self._step, self._fruitless = step, []
        # The same traceback twice from the same place is a bug, and not bad luck.
        traces = [earlier.message.partition("\n")[2] for earlier in self._fruitless if earlier.kind == "crash"]
        if failure.would_recur or self._max_restarts == 0 or failure.message.partition("\n")[2] in traces:
            return failure
        if len(self._fruitless) >= self._max_restarts:
            reason = f"Giving up after run.max_restarts={self._max_restarts} restarts with no new checkpoint."
            return failure._replace(message=f"{failure.message}\n{reason}")
        self._fruitless.append(failure)
        return None
