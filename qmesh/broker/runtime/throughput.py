"""Counts of messages that can also say how many came lately. What is idle costs no work."""

from array import array
from bisect import bisect_left
from typing import NamedTuple

from qmesh.broker.runtime.history import DAY_MS, HOUR_MS, MINUTE_MS

_STEP_MS = 10_000
_STEPS_MS = {MINUTE_MS: _STEP_MS, 10 * MINUTE_MS: MINUTE_MS, HOUR_MS: 10 * MINUTE_MS, DAY_MS: HOUR_MS}
"""How finely the start of a span of up to each length is known."""
_WIDTH = 4  # a mark is a time and the three totals before it


class Totals(NamedTuple):
    times: int
    """How often messages were added."""
    messages: int
    bytes: int


def start_of(span_ms: int, now_ms: int) -> int:
    """The last time, at least that long ago and at most a day, since which a `Throughput` knows its totals."""
    step_ms = next(step_ms for longest_ms, step_ms in _STEPS_MS.items() if span_ms <= longest_ms)
    return (now_ms - span_ms) // step_ms * step_ms


class Throughput:
    """Times are of the monotonic clock."""

    __slots__ = ("_marks", "_next_mark_ms", "bytes", "messages", "times")

    def __init__(self) -> None:
        self.times = self.messages = self.bytes = self._next_mark_ms = 0
        self._marks = array("q")

    def add(self, now_ms: int, count: int, size: int) -> None:
        if now_ms >= self._next_mark_ms:
            self._mark(now_ms)
        self.times += 1
        self.messages += count
        self.bytes += size

    def since(self, start_ms: int) -> Totals:
        """What was added from a time that `start_of` gave."""
        at = bisect_left(self._marks[::_WIDTH], start_ms) * _WIDTH
        if at == len(self._marks):
            return Totals(0, 0, 0)
        _, times, messages, size = self._marks[at : at + _WIDTH]
        return Totals(self.times - times, self.messages - messages, self.bytes - size)

    def _mark(self, now_ms: int) -> None:
        is_new_minute = now_ms // MINUTE_MS != (self._next_mark_ms - 1) // MINUTE_MS
        self._next_mark_ms = (now_ms // _STEP_MS + 1) * _STEP_MS
        if is_new_minute:
            self._thin_out(now_ms)
        self._marks.extend((now_ms, self.times, self.messages, self.bytes))

    def _thin_out(self, now_ms: int) -> None:
        """Keep only the first mark in each step at which a span may still start."""
        times = self._marks[::_WIDTH]
        starts = [range(start_of(span_ms, now_ms), now_ms, step_ms) for span_ms, step_ms in _STEPS_MS.items()]
        kept = sorted({bisect_left(times, start_ms) * _WIDTH for some in starts for start_ms in some})
        self._marks = array("q", [number for at in kept for number in self._marks[at : at + _WIDTH]])
