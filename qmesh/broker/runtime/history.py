"""Past values of a few counters and lengths, for charts. They are kept in memory, and get coarser with age."""

from array import array
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import pairwise

SAMPLE_MS = 5000
MINUTE_MS = 60_000
HOUR_MS = 60 * MINUTE_MS
DAY_MS = 24 * HOUR_MS
RECENT_MS = 5 * MINUTE_MS
"""Every sample is kept for this long. After that, only the last of each minute is, and its highest lengths."""

COUNTERS = ("publish", "deliver_get", "ack")
LENGTHS = ("messages_ready", "messages_unacknowledged")
COLUMNS = (*COUNTERS, *LENGTHS)
_WIDTH = 1 + len(COLUMNS)  # a row begins with its time
_LENGTHS_AT = range(1 + len(COUNTERS), _WIDTH)


class History:
    """A sample holds until the next, so what doesn't change takes no room. Times are of the monotonic clock."""

    __slots__ = ("_recent_at", "_rows", "_span_ms")

    def __init__(self, span_ms: int) -> None:
        self._span_ms = span_ms
        self._rows = array("q")
        self._recent_at = 0  # the rows before this index have been thinned out

    def add(self, at_ms: int, values: Mapping[str, int]) -> None:
        self._rows.extend([at_ms, *[values.get(column, 0) for column in COLUMNS]])
        self.trim(at_ms)

    def trim(self, now_ms: int) -> None:
        rows, at = self._rows, self._recent_at
        while at + _WIDTH < len(rows) and rows[at + _WIDTH] <= now_ms - RECENT_MS:
            if self._can_drop(at):
                del rows[at : at + _WIDTH]
            else:
                at += _WIDTH
        expired = 0
        while expired < at and rows[expired + _WIDTH] <= now_ms - self._span_ms - MINUTE_MS:
            expired += _WIDTH
        del rows[:expired]
        self._recent_at = at - expired

    def _can_drop(self, at: int) -> bool:
        """A minute keeps its last row, and before that one row into which this folds any higher lengths."""
        rows, minute = self._rows, _minute(self._rows[at])
        if minute != _minute(rows[at + _WIDTH]):
            return False
        if at and minute == _minute(rows[at - _WIDTH]):
            for column in _LENGTHS_AT:
                rows[at - _WIDTH + column] = max(rows[at - _WIDTH + column], rows[at + column])
            return True
        return all(rows[at + column] <= rows[at + _WIDTH + column] for column in _LENGTHS_AT)

    def values(self, column: str, times: Sequence[int]) -> list[int]:
        """Its value at each time, which is 0 before the first sample."""
        values, places = self._look_up(column, times)
        return [values[place] for place in places]

    def peaks(self, length: str, times: Sequence[int]) -> list[int]:
        """Its highest value in the step that ends at each time. The times are newest first."""
        values, places = self._look_up(length, times)
        return [max(values[min(old + 1, new) : new + 1]) for new, old in pairwise(places + places[-1:])]

    def _look_up(self, column: str, times: Sequence[int]) -> tuple[list[int], list[int]]:
        """All of a column's values, and the place of the one that holds at each time."""
        sampled, values = self._rows[::_WIDTH], [0, *self._rows[1 + COLUMNS.index(column) :: _WIDTH]]
        return values, [bisect_right(sampled, at_ms) for at_ms in times]


def _minute(at_ms: int) -> int:
    return (at_ms - 1) // MINUTE_MS


def sample_times(newest_ms: int, age_ms: int, step_ms: int) -> list[int]:
    """The times, newest first and at least `step_ms` apart, at which a `History` is exact."""
    resolution_ms = SAMPLE_MS if step_ms < MINUTE_MS else MINUTE_MS
    step_ms = -(-step_ms // resolution_ms) * resolution_ms
    grid_ms = min(step_ms, MINUTE_MS)  # so that the steps fall on whole minutes where they can
    start_ms = newest_ms // grid_ms * grid_ms
    times = range(start_ms, start_ms - age_ms - 1, -step_ms)
    return [at_ms for at_ms in times if at_ms >= newest_ms - RECENT_MS or not at_ms % MINUTE_MS]
