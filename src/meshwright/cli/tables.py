"""Plain tables for standard output."""

from collections.abc import Iterable

from rich.console import Console
from rich.table import Table

_BAR_WIDTH = 20
_PIPE_WIDTH = 120


def output() -> Console:
    """Users' text stays text: it is never read as markup."""
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    return console


def printable(text: str) -> str:
    """With control characters spelled out, for a terminal would obey them."""
    return "".join(char if char.isprintable() or char in "\n\t" else ascii(char)[1:-1] for char in text)


def table(headers: Iterable[str], rows: Iterable[Iterable[object]]) -> Table:
    """A header that begins with < is aligned left."""
    result = Table(box=None, header_style="bold", pad_edge=False)
    for header in headers:
        result.add_column(
            header.removeprefix("<"), justify="left" if header.startswith("<") else "right", overflow="fold"
        )
    for row in rows:
        result.add_row(*map(str, row))
    return result


def bar(share: float) -> str:
    return "#" * round(_BAR_WIDTH * min(1.0, share))
