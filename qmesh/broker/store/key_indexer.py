"""Decides when segments get their key indexes, so that sending pays next to nothing for them.

Messages are indexed once they have been in the log for a while, so those that consumers take promptly seldom are. While
the log is in use, each short step is followed by a long pause, since every thread competes with the core for the
interpreter. A search reads through whatever has no index yet.
"""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from twisted.logger import Logger

from qmesh.broker.store.index import BadIndexError
from qmesh.broker.store.key_index import WHOLE, Blocks, KeyIndexBuilder, KeysOf, find_blocks
from qmesh.broker.store.segments import Segment, Segments
from qmesh.broker.store.workers import Workers

_log = Logger()
_WAIT_TICKS = 20
_SEGMENT_BYTES_MIN = 256 << 10  # less is searched as quickly without an index
_GROWTH_BYTES_MIN = 1 << 20  # before the index of the segment that is being written is saved again
_STEP_COUNT = 256
_STEP_BYTES = 1 << 20
_PAUSE_SECONDS = 0.04
_BUSY_BYTES = 8 << 20  # written since the tick before last, at which senders need all the time there is
_BUSY_PAUSE_SECONDS = 0.5


class KeyIndexer:
    """Its files are used only by the background worker, and so never while compaction runs."""

    def __init__(self, segments: Segments, workers: Workers, position: Callable[[], int]) -> None:
        self.keys_of: KeysOf | None = None
        """Nothing is indexed without it."""
        self.saved_count = 0
        self._segments = segments
        self._workers = workers
        self._position = position
        self._positions: deque[int] = deque(maxlen=_WAIT_TICKS)  # how far the log was synced at the last ticks
        self._ends: dict[bytes, int] = {}  # how far each segment is indexed, by its salt
        self._skipped: set[bytes] = set()
        self._waiting: list[tuple[Segment, int]] = []
        self._builder: KeyIndexBuilder | None = None
        self._is_working = self._has_room = False

    def tick(self, has_room: bool) -> None:
        self._has_room = has_room
        self._positions.append(self._position())
        if not self._is_working and len(self._positions) == _WAIT_TICKS:
            self._plan()
            self._work()

    def stop(self) -> None:
        self.keys_of = None

    def blocks(self, segment: Segment, hashes: Sequence[int]) -> Blocks | None:
        """`find_blocks`, or None if the segment has no sound index. Call it on the background worker."""
        try:
            return find_blocks(self._segments.disk, segment, hashes)
        except BadIndexError:
            with suppress(OSError):
                self._segments.disk.delete(segment.key_index_name)
            self._ends[segment.salt] = 0
            return None

    def _plan(self) -> None:
        old_below = self._positions[0]
        segments = [segment for segment in self._segments.all() if segment.base <= old_below]
        salts = {segment.salt for segment in segments}
        self._skipped &= salts
        for salt in set(self._ends) - salts:
            del self._ends[salt]
        work = [(segment, WHOLE) for segment in segments[:-1]]
        work += [(segment, old_below - segment.base) for segment in segments[-1:] if not segment.packed]
        self._waiting = [
            (segment, stop)
            for segment, stop in work
            if stop - self._ends.get(segment.salt, 0) >= _GROWTH_BYTES_MIN and segment.salt not in self._skipped
        ]

    def _work(self) -> None:
        keys_of = self.keys_of if self._has_room and self._waiting else None
        self._is_working = keys_of is not None
        if keys_of is None:
            self._builder = None
        else:
            step = partial(self._step, *self._waiting[-1], keys_of)
            self._workers.run(self._workers.background, step, self._next, self._failed)

    def _step(self, segment: Segment, stop: int, keys_of: KeysOf) -> bool:
        """Returns whether the segment needs no more steps."""
        if self._segments.holding(segment.base) is not segment:
            return True
        if self._builder is None:
            if self._segments.size(segment) < _SEGMENT_BYTES_MIN:
                self._skipped.add(segment.salt)
                return True
            if (found := self.blocks(segment, [0])) and found.end >= stop:
                self._ends[segment.salt] = found.end
                return True
            self._builder = KeyIndexBuilder(self._segments.disk, segment, stop, keys_of)
        if is_saved := self._builder.advance(_STEP_COUNT, _STEP_BYTES):
            self._ends[segment.salt] = stop
            self.saved_count += 1
        return is_saved

    def _next(self, is_finished: bool) -> None:
        if is_finished:
            self._builder = None
            self._waiting.pop()
        written_bytes = self._position() - self._positions[-2]
        if self.keys_of is None or not written_bytes:
            self._work()
        else:
            self._workers.core.schedule(
                _PAUSE_SECONDS if written_bytes < _BUSY_BYTES else _BUSY_PAUSE_SECONDS, self._work
            )

    def _failed(self, error: Exception) -> None:
        segment, _ = self._waiting[-1]
        path = self._segments.disk.path(segment.name)
        _log.warn("{path} gets no key index, so look-ups will read all of it: {error}", path=path, error=error)
        self._skipped.add(segment.salt)
        self._next(is_finished=True)
