"""Which files hold a box of a parameter.

The index lists buckets and how they are cut, not every rank's pieces, so it does not grow with the data groups.
"""

from collections import defaultdict
from collections.abc import Iterator

from meshwright.checkpoint.manifest import BucketRecord, GroupRecord
from meshwright.spec.buckets import plan_buckets
from meshwright.spec.layout import Layout
from meshwright.spec.model import ModelSpec
from meshwright.spec.params import Box


def describe_groups(model: ModelSpec, layout: Layout, seq_len: int) -> list[GroupRecord]:
    """For a checkpoint in which file r is rank r's."""
    groups = []
    kinds = (False, True) if model.experts else (False,)
    for is_expert, ranks in ((kind, ranks) for kind in kinds for ranks in layout.data_groups(kind)):
        place = layout.coordinate(ranks[0], "tp"), layout.coordinate(ranks[0], "pp"), layout.ep_index(ranks[0])
        plans = plan_buckets(model, layout, seq_len, *place)
        buckets = [
            BucketRecord(
                slices=[
                    (s.name, s.box.rows.start, s.box.rows.stop, s.box.columns.start, s.box.columns.stop)
                    for s in plan.params
                ],
                part_size=plan.part_size,
            )
            for plan in plans
            if plan.is_first_copy and not plan.is_frozen and plan.key.is_expert == is_expert
        ]
        by_part = sorted(range(len(ranks)), key=layout.sharding(is_expert).part_index)
        groups.append(GroupRecord(files=[ranks[index] for index in by_part], buckets=buckets))
    return groups


class Index:
    def __init__(self, groups: list[GroupRecord]) -> None:
        self._slices: dict[str, list[tuple[Box, int, int, list[int]]]] = defaultdict(list)
        for group in groups:
            for bucket in group.buckets:
                offset = 0
                for name, top, bottom, left, right in bucket.slices:
                    box = Box(range(top, bottom), range(left, right))
                    self._slices[name].append((box, offset, bucket.part_size, group.files))
                    offset += box.size

    def files_with(self, name: str, wanted: Box) -> Iterator[int]:
        for box, offset, part_size, files in self._slices[name]:
            if (shared := box.overlap(wanted)).size:
                rows, columns = shared.within(box)
                first = offset + rows.start * len(box.columns) + columns.start
                last = offset + (rows.stop - 1) * len(box.columns) + columns.stop - 1
                yield from files[first // part_size : last // part_size + 1]
