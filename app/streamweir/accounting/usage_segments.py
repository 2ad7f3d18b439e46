"""The ranges of days and the groupings for which the ledger has rollups."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Final, NamedTuple

# Powers of two, so that any period is the sum of a few segments.
SEGMENT_LENGTHS: Final = (1, 2, 4, 8, 16, 32, 64)
# A grouping's index is its stored id, so new ones go at the end.
GROUPINGS: Final = (
    {"model"},
    {"model", "tag"},
    {"key"},
    {"user"},
    {"key", "model"},
    {"user", "model"},
    {"key", "user"},
    {"key", "tag"},
)


class Segment(NamedTuple):
    """`first_day` is an epoch day, and a multiple of `day_count`."""

    first_day: int
    day_count: int

    @property
    def id(self) -> int:
        return self.first_day * 1000 + self.day_count

    @property
    def days(self) -> range:
        return range(self.first_day, self.first_day + self.day_count)


@dataclass(frozen=True)
class UsageSelection:
    # In the order of `UsageDimension`.
    dimensions: Sequence[str]
    filters: Mapping[str, str]
    days: range

    @property
    def grouping_id(self) -> int | None:
        """The smallest rollup that can answer. One by tag counts a request once for each tag."""
        dimensions = {*self.dimensions, *self.filters} - {"day"}
        for grouping_id, grouping in enumerate(GROUPINGS):
            if dimensions <= grouping and ("tag" in dimensions) == ("tag" in grouping):
                return grouping_id
        return None


def list_segments_with_day(day: int) -> list[Segment]:
    return [Segment(day - day % length, length) for length in SEGMENT_LENGTHS]


def list_segments_within(days: range) -> list[Segment]:
    """Each segment follows the shorter ones that it is the sum of."""
    return [
        segment
        for day in days
        for segment in list_segments_with_day(day)
        if segment.days[-1] == day and segment.first_day in days
    ]


def partition_days(
    days: range, segment_ids: Container[int], max_length: int
) -> tuple[list[Segment], list[int]]:
    """Returns the fewest of the given segments that fit in `days`, and the remaining days."""
    segments, remaining_days, day = [], [], days.start
    while day in days:
        candidates = [
            segment
            for segment in list_segments_with_day(day)
            if segment.first_day == day
            and segment.day_count <= min(max_length, days.stop - day)
            and segment.id in segment_ids
        ]
        if candidates:
            segments.append(candidates[-1])
            day += candidates[-1].day_count
        else:
            remaining_days.append(day)
            day += 1
    return segments, remaining_days
