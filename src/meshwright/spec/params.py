"""One record per parameter and rank. Whatever reads, sums or stores a parameter goes by it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

Copies = Literal["tp", "kv", "tied"]


class Box(NamedTuple):
    """A rectangle of a parameter, in global coordinates. A vector is a matrix of one column."""

    rows: range
    columns: range

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.columns)

    @property
    def size(self) -> int:
        return len(self.rows) * len(self.columns)

    def overlap(self, other: "Box") -> "Box":
        rows, columns = (range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(self, other, strict=True))
        return Box(rows, columns)

    def within(self, outer: "Box") -> tuple[slice, slice]:
        """The index of this box in an array that holds `outer`."""
        rows, columns = (slice(a.start - b.start, a.stop - b.start) for a, b in zip(self, outer, strict=True))
        return rows, columns

    def cover(self, start: int, stop: int) -> Iterator["Box"]:
        """Elements `start` to `stop` of this box, counted row by row, as at most three boxes in order."""
        width = len(self.columns)
        while start < stop:
            row, column = divmod(start, width)
            whole_rows = 0 if column else (stop - start) // width
            if whole_rows:
                box = Box(self.rows[row : row + whole_rows], self.columns)
            else:
                box = Box(self.rows[row : row + 1], self.columns[column : column + stop - start])
            yield box
            start += box.size

    def tiles(self, height: int, width: int) -> Iterator["Box"]:
        """This box, cut along a grid that begins at the parameter's corner."""
        return (Box(rows, columns) for rows in _cells(self.rows, height) for columns in _cells(self.columns, width))

    def bands(self, most_elements: int) -> Iterator["Box"]:
        """This box as bands of whole rows, each of a bounded size."""
        height = max(1, most_elements // len(self.columns))
        for row in range(0, len(self.rows), height):
            yield Box(self.rows[row : row + height], self.columns)


def _cells(span: range, size: int) -> list[range]:
    return [
        range(max(at, span.start), min(at + size, span.stop))
        for at in range(span.start // size * size, span.stop, size)
    ]


def whole_box(shape: tuple[int, ...]) -> Box:
    return Box(range(shape[0]), range(math.prod(shape[1:])))


@dataclass(frozen=True)
class Param:
    name: str
    """The Hugging Face name, the same on every layout."""
    shape: tuple[int, ...]
    """Of the whole parameter."""
    box: Box
    """This rank's slice, before ZeRO cuts it further."""
    copies: Copies | None = None
    """The group, beside dp and cp, whose ranks all hold this slice. Each has a part of its gradient, to be summed."""
    row_alignment: int = 1
    """Its bucket holds rows of zeros after it, up to a multiple of this."""

    @property
    def held_shape(self) -> tuple[int, ...]:
        rows, columns = self.box.shape
        return (rows + -rows % self.row_alignment, columns)[: len(self.shape)]

    @property
    def is_vector(self) -> bool:
        return len(self.shape) == 1
