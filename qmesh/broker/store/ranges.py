"""Sets of offsets, held as ranges."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator


def to_bounds(offsets: Iterable[int]) -> list[int]:
    """Distinct offsets as [start, end, start, end, ...], each end being one past its range."""
    ordered = sorted(offsets)
    if ordered and ordered[-1] - ordered[0] == len(ordered) - 1:
        return [ordered[0], ordered[-1] + 1]
    bounds: list[int] = []
    for offset in ordered:
        if bounds and bounds[-1] == offset:
            bounds[-1] += 1
        else:
            bounds += (offset, offset + 1)
    return bounds


class RangeSet:
    __slots__ = ("bounds",)

    def __init__(self, bounds: Iterable[int] = ()) -> None:
        self.bounds = array("q", bounds)

    def __contains__(self, offset: int) -> bool:
        return bisect_right(self.bounds, offset) % 2 == 1

    def add(self, start: int, end: int) -> int:
        """Add a range, and return how many of its offsets were new."""
        added = sum(map(len, self.gaps(start, end)))
        left, right = bisect_left(self.bounds, start), bisect_right(self.bounds, end)
        self.bounds[left:right] = array("q", [start] * (left % 2 == 0) + [end] * (right % 2 == 0))
        return added

    def gaps(self, start: int, end: int) -> Iterator[range]:
        """The parts of a range that are not in the set."""
        bounds = self.bounds
        at = bisect_right(bounds, start)
        if at % 2:
            start, at = bounds[at], at + 1
        while start < end:
            if at == len(bounds):
                yield range(start, end)
                return
            yield range(start, min(bounds[at], end))
            start, at = bounds[at + 1], at + 2
