"""One record per parameter and rank. Whatever reads, sums or stores a parameter goes by it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

ReplicaGroup = Literal["tp", "kv", "tied"]
Rule = Literal["adamw", "adam", "muon", "frozen"]
"""How a parameter is updated: by Adam with weight decay or without, by Muon, or not at all. Vectors never decay."""
MOMENTS: dict[Rule, int] = {"adamw": 2, "adam": 2, "muon": 1, "frozen": 0}
"""How many fp32 numbers the optimizer keeps for an element, beside its master weight."""
Shapes = Mapping[str, tuple[int, ...]]


class Box(NamedTuple):
    """A rectangle of a parameter, in global coordinates. All dims after the first count as its columns."""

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
        """This box in pieces of a bounded size, in order. They are whole rows, unless one row is too large."""
        height = max(1, most_elements // len(self.columns))
        for row in range(0, len(self.rows), height):
            for column in range(0, len(self.columns), most_elements):
                yield Box(self.rows[row : row + height], self.columns[column : column + most_elements])


def _cells(span: range, size: int) -> list[range]:
    return [
        range(max(at, span.start), min(at + size, span.stop))
        for at in range(span.start // size * size, span.stop, size)
    ]


def even_share(size: int, parts: int, index: int) -> range:
    """Share `index` of `size` items. The first shares are the larger ones, by one item."""
    base, extra = divmod(size, parts)
    start = index * base + min(index, extra)
    return range(start, start + base + (index < extra))


def whole_box(shape: tuple[int, ...]) -> Box:
    return Box(range(math.prod(shape[:1])), range(math.prod(shape[1:])))


@dataclass(frozen=True)
class Param:
    name: str
    """The same on every layout."""
    shape: tuple[int, ...]
    """Of the whole parameter."""
    box: Box
    """This rank's slice, before ZeRO cuts it further. Only a matrix is cut by columns."""
    replicated_over: ReplicaGroup | None = None
    """The group, beside dp and cp, whose ranks all hold this slice. Each has a part of its gradient, to be summed."""
    row_alignment: int = 1
    """Its bucket holds rows of zeros after it, up to a multiple of this."""
    rule: Rule = "adamw"
    is_expert: bool = False
    """Whether it has a row for each expert. Then ep cuts it, and the ranks with the same experts share its state."""
    is_adapter: bool = False
    """Whether it is a factor of LoRA, which the model's files do not hold."""

    @classmethod
    def of_experts(cls, name: str, shape: tuple[int, ...]) -> "Param":
        return cls(name, shape, whole_box(shape), is_expert=True)

    def on_expert_rank(self, ep: int, ep_index: int) -> "Param":
        if not self.is_expert:
            return self
        return replace(self, box=self.box._replace(rows=even_share(self.shape[0], ep, ep_index)))

    @classmethod
    def replicated(cls, name: str, shape: tuple[int, ...], tp: int) -> "Param":
        """Whole on every tensor rank."""
        return cls(name, shape, whole_box(shape), "tp" if tp > 1 else None)

    @property
    def held_shape(self) -> tuple[int, ...]:
        rows, columns = self.box.shape
        inner = (columns,) if len(self.shape) == 2 else self.shape[1:]
        return (rows + -rows % self.row_alignment, *inner)[: len(self.shape)]

    @property
    def is_vector(self) -> bool:
        return len(self.shape) <= 1


class Stored(NamedTuple):
    """Some parameters, and the tensors in which a model's files keep them."""

    params: tuple[str, ...]
    tensors: Shapes
    converted: bool = False
    """Whether transformers rearranges them. Otherwise each tensor is the parameters' rows, one after the other."""
    stacked: bool = False
    """Whether the tensors are instead equal pieces of the one parameter, end to end, as experts are often kept."""


class Arrangement(NamedTuple):
    """How the tensors of a model's files relate to its parameters."""

    trained: Sequence[Stored]
    carried: Sequence[Stored] = ()
    """What training does not change: buffers, a vision tower, and tensors that the model passes over."""
