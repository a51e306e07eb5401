"""Progress and warnings for the user."""

import sys
from contextlib import suppress


def tell(message: str) -> None:
    """A reader that has gone, such as a closed terminal, is no reason to stop a run."""
    with suppress(OSError):
        print(message, file=sys.stderr, flush=True)
