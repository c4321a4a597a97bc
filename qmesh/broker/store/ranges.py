"""Sets of offsets, held as ranges."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from operator import itemgetter

import msgspec

_BLOCK_BOUNDS = 1024
_last = itemgetter(-1)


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


class RangeSet(msgspec.Struct, eq=False, gc=False, kw_only=True):
    """Its bounds are kept in short sorted blocks, so a change costs the same however many ranges there are."""

    _blocks: "list[array[int]] | tuple[()]" = ()

    @classmethod
    def of(cls, bounds: Sequence[int]) -> "RangeSet":
        return cls(_blocks=_split(array("q", bounds))) if bounds else cls()

    @property
    def bounds(self) -> list[int]:
        """As [start, end, start, end, ...]."""
        return list(chain.from_iterable(self._blocks))

    def __contains__(self, offset: int) -> bool:
        at = bisect_right(self._blocks, offset, key=_last)
        return at < len(self._blocks) and bisect_right(self._blocks[at], offset) % 2 == 1

    def first_gap(self, start: int) -> int:
        """The lowest offset from `start` on that is not in the set, which has none below `start`."""
        blocks = self._blocks
        return blocks[0][1] if blocks and blocks[0][0] == start else start

    def add(self, start: int, end: int) -> int:
        """Add a range that isn't empty, and return how many of its offsets were new."""
        blocks = self._blocks
        if not blocks:
            self._blocks = [array("q", (start, end))]
            return end - start
        if blocks[-1][-1] == start:
            blocks[-1][-1] = end
            return end - start
        if blocks[-1][-2] <= start and end <= blocks[-1][-1]:  # as when a second group reads what the first has
            return 0
        at = bisect_left(blocks, start, hi=len(blocks) - 1, key=_last)
        block = blocks[at]
        while at + 1 < len(blocks) and blocks[at + 1][0] <= end:
            block += blocks.pop(at + 1)
        left, right = bisect_left(block, start), bisect_right(block, end)
        covered = [start] * (left % 2) + block[left:right].tolist() + [end] * (right % 2)
        block[left:right] = array("q", [start] * (left % 2 == 0) + [end] * (right % 2 == 0))
        if len(block) > 2 * _BLOCK_BOUNDS:
            blocks[at : at + 1] = _split(block)
        return end - start - sum(covered[1::2]) + sum(covered[::2])

    def add_all(self, bounds: Sequence[int]) -> tuple[list[tuple[int, int]], int]:
        """Add ranges. Returns the start and end of each part that was new, and how many offsets those hold."""
        added, count = [], 0
        for at in range(0, len(bounds), 2):
            start, end = bounds[at], bounds[at + 1]
            if start < end and self._fill_gap(start, end):
                added.append((start, end))
                count += end - start
            else:
                for gap in list(self.gaps(start, end)):
                    added.append((gap.start, gap.stop))
                    count += self.add(gap.start, gap.stop)
        return added, count

    def _fill_gap(self, start: int, end: int) -> bool:
        """A shortcut for a range that lies within one gap of the last block. False if it changed nothing."""
        if not self._blocks or start < (block := self._blocks[-1])[0] or len(block) >= 2 * _BLOCK_BOUNDS:
            return False
        at = bisect_right(block, start)
        following = block[at] if at < len(block) else end + 1
        if at % 2 or end > following:
            return False
        if block[at - 1] != start:
            if end == following:
                block[at] = start
            else:
                block.insert(at, end)
                block.insert(at, start)
        elif end == following:
            del block[at - 1 : at + 1]
        else:
            block[at - 1] = end
        return True

    def gaps(self, start: int, end: int) -> Iterator[range]:
        """The parts of a range that are not in the set."""
        blocks = self._blocks
        for block_at in range(bisect_right(blocks, start, key=_last), len(blocks)):
            block = blocks[block_at]
            for at in range(bisect_right(block, start) & ~1, len(block), 2):
                if start >= end:
                    return
                if start < block[at]:
                    yield range(start, min(block[at], end))
                start = block[at + 1]
        if start < end:
            yield range(start, end)


def _split(bounds: "array[int]") -> "list[array[int]]":
    return [bounds[at : at + _BLOCK_BOUNDS] for at in range(0, len(bounds), _BLOCK_BOUNDS)]
