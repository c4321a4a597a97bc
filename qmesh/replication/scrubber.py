"""Checks a member's closed segments in the background, since a follower never reads them otherwise."""

from contextlib import closing

from qmesh.broker.store import DamageError, IDisk
from qmesh.broker.store.segments import Segment, base_of, read_header, segment_names
from qmesh.replication.checksums import read_piece


class Scrubber:
    """Goes round the files a piece at a time. `step` blocks."""

    def __init__(self, disk: IDisk, piece_bytes: int) -> None:
        self._disk = disk
        self._piece_bytes = piece_bytes
        self._names: list[str] = []
        self._segment: Segment | None = None
        self._place = 0

    def step(self) -> int | None:
        """Check one piece. Returns the base of its segment if it is damaged."""
        if not self._names:
            self._names = segment_names(self._disk)[-2::-1]
            return None
        name = self._names[-1]
        try:
            if self._check_piece(name):
                return None
        except FileNotFoundError:  # compaction has taken it
            pass
        except (DamageError, OSError):
            self._next()
            return base_of(name)
        self._next()
        return None

    def _check_piece(self, name: str) -> bool:
        """Whether more of the file is left."""
        segment = read_header(self._disk, name)
        if segment != self._segment:
            self._segment, self._place = segment, 0
        with closing(self._disk.open(name)) as file:
            size = file.size()
        try:
            self._place += len(read_piece(self._disk, segment, self._place, size, self._piece_bytes))
        except DamageError:
            if read_header(self._disk, name) == segment:  # or else compaction replaced it meanwhile
                raise
        return self._place < size

    def _next(self) -> None:
        self._names.pop()
        self._segment = None
