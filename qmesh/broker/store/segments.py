"""The log's files. Each starts with

    "QMESHLOG" | u32 format version | u8 packed | u64 epoch | u64 base
    | u64 end if packed, else the store's id | 8 bytes of salt | u32 CRC-32

In a segment as first written, a record's position is the base plus its place in the file. Compaction writes packed
segments, which hold the surviving messages from `base` to `end` under their old positions.

Every record of format 1 means the same in format 2, so old segments stay as they are until compaction takes them.
"""

from __future__ import annotations

import os
import re
import struct
import threading
from bisect import bisect_right, insort
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from functools import cached_property
from operator import attrgetter
from zlib import crc32

import attrs

from qmesh.broker.store import records
from qmesh.broker.store.checkpoint import load_state
from qmesh.broker.store.disk import IDisk
from qmesh.broker.store.errors import DamageError, FormatError
from qmesh.broker.store.state import StoreState

FORMAT_VERSION = 2
_VERSION_MAX = 255  # no format will pass this, so a higher number is damage
_MAGIC = b"QMESHLOG"
_HEADER = struct.Struct("<8sI?QQQ8s")
HEADER_BYTES = _HEADER.size + 4
_NAME = re.compile(r"log/\d{20}\.log")
_base = attrgetter("base")


@attrs.frozen
class Segment:
    base: int
    packed: bool = False
    end: int = 0
    """Packed segments only: the position after the last segment that it replaces."""
    salt: bytes = attrs.Factory(lambda: os.urandom(8))
    """Random bytes that tell this file from others of its name, and its records from look-alikes inside messages."""
    epoch: int = 0
    """The epoch of the leader that wrote it. Without replication it stays 0."""
    store_id: int = 0
    """The store's identity: see `Store.id`. It is 0 in packed segments and in format 1."""
    version: int = attrs.Factory(lambda: FORMAT_VERSION)

    @cached_property
    def name(self) -> str:
        return f"log/{self.base:020}.log"

    @property
    def draft_name(self) -> str:
        return f"log/{self.base:020}.tmp"

    @property
    def index_name(self) -> str:
        return f"index/{self.base:020}.index"

    @property
    def key_index_name(self) -> str:
        return f"index/{self.base:020}.keys"

    def holds(self, base: int) -> bool:
        """Whether this is the file for what was written to the segment that began at `base`."""
        return self.base == base or self.base < base < self.end

    def next_at(self, base: int) -> Segment:
        """A new segment by the same writer. Its salt is new, so only that writer ever adds to it."""
        return Segment(base, epoch=self.epoch, store_id=self.store_id)

    def header(self) -> bytes:
        end_or_id = self.end if self.packed else self.store_id
        fields = _HEADER.pack(_MAGIC, self.version, self.packed, self.epoch, self.base, end_or_id, self.salt)
        return fields + crc32(fields).to_bytes(4, "little")


def new_store_id() -> int:
    return int.from_bytes(os.urandom(8), "little") | 1


def segment_names(disk: IDisk) -> list[str]:
    return [name for name in disk.names("log") if _NAME.fullmatch(name)]


def base_of(name: str) -> int:
    return int(name.removeprefix("log/").removesuffix(".log"))


def read_header(disk: IDisk, name: str) -> Segment:
    with closing(disk.open(name)) as file:
        data = file.read(0, HEADER_BYTES)
    if len(data) < HEADER_BYTES or not data.startswith(_MAGIC):
        raise DamageError(disk.path(name), 0, "it has no segment header")
    _, version, packed, epoch, base, end_or_id, salt = _HEADER.unpack_from(data)
    end, store_id = (end_or_id, 0) if packed else (0, end_or_id)
    segment = Segment(base, packed, end, salt, epoch, store_id, version)
    # A header that would be sound but for its version number is damaged, not new.
    known = (attrs.evolve(segment, version=each).header()[_HEADER.size :] for each in range(1, FORMAT_VERSION + 1))
    if FORMAT_VERSION < version <= _VERSION_MAX and data[_HEADER.size :] not in known:
        raise FormatError(
            f"{disk.path(name)} is in store format {version}, and this qmesh reads up to format {FORMAT_VERSION}: "
            "upgrade qmesh"
        )
    if segment.header() != data or segment.name != name:
        raise DamageError(disk.path(name), 0, "its header fails its checksum or belongs to another file")
    return segment


def read_checkpoint(disk: IDisk, segment: Segment) -> StoreState:
    state = load_state(checkpoint_body(disk, segment))
    state.segment = segment.base
    return state


def checkpoint_body(disk: IDisk, segment: Segment) -> memoryview:
    with closing(disk.open(segment.name)) as file:
        length = int.from_bytes(file.read(HEADER_BYTES + 4, 4), "little")
        data = memoryview(file.read(HEADER_BYTES, min(length, file.size())))
    if records.check(data, 0) != (length, segment.base + HEADER_BYTES, records.Kind.CHECKPOINT):
        raise DamageError(disk.path(segment.name), HEADER_BYTES, "its checkpoint is missing or fails its checksum")
    return data[records.HEADER.size :]


def write_draft(disk: IDisk, segment: Segment, contents: Iterable[bytes]) -> None:
    """Write and sync a segment under a temporary name, so that a `.log` file is never seen half made."""
    try:
        with closing(disk.create(segment.draft_name)) as file:
            file.append(segment.header())
            for data in contents:
                file.append(data)
            file.sync()
    except BaseException:
        with suppress(OSError):
            disk.delete(segment.draft_name)
        raise


class Segments:
    """The segments on a disk, shared by the writer, the reader and the compactor."""

    def __init__(self, disk: IDisk) -> None:
        self.disk = disk
        self.reading = threading.RLock()
        """Held while a segment is read, so that compaction doesn't replace it midway."""
        self._changing = threading.Lock()
        self._all: list[Segment] = []

    def load(self) -> None:
        """Read the headers, and finish what a crash interrupted."""
        found = [read_header(self.disk, name) for name in segment_names(self.disk)]
        self.disk.sync_folder("log")
        for segment in found:
            if self._all and segment.base < self._all[-1].end:
                self.disk.delete(segment.name)
            else:
                self._all.append(segment)
        indexes = {name for segment in self._all for name in (segment.index_name, segment.key_index_name)}
        drafts = [name for name in self.disk.names("log") if name.endswith(".tmp")]
        for name in drafts + [name for name in self.disk.names("index") if name not in indexes]:
            self.disk.delete(name)

    def all(self) -> list[Segment]:
        with self._changing:
            return list(self._all)

    def file_for(self, base: int) -> Segment | None:
        """The file that now holds what was written to the segment that began at `base`."""
        segment = self.holding(base)
        return segment if segment is not None and segment.holds(base) else None

    def holding(self, position: int) -> Segment | None:
        """The segment that holds a position, if any still does."""
        with self._changing:
            at = bisect_right(self._all, position, key=_base)
            return self._all[at - 1] if at else None

    def size(self, segment: Segment) -> int:
        with closing(self.disk.open(segment.name)) as file:
            return file.size()

    def end(self, segment: Segment) -> int:
        return segment.end if segment.packed else segment.base + self.size(segment)

    def install(self, segment: Segment) -> None:
        """Give a draft its real name, in place of the segments that it packs."""
        self.disk.rename(segment.draft_name, segment.name)
        with self._changing:
            self._all = [other for other in self._all if not segment.base <= other.base < segment.end]
            insort(self._all, segment, key=_base)

    def delete(self, segments: Sequence[Segment]) -> None:
        with self.reading, self._changing:
            gone = set(segments)
            self._all = [segment for segment in self._all if segment not in gone]
        for segment in segments:
            self.disk.delete(segment.name)
            self.disk.delete(segment.index_name)
            self.disk.delete(segment.key_index_name)
