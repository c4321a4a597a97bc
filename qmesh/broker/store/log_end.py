"""The file `log/end`, which says how far the log has been synced.

    u64 base of the last segment | u64 position | u64 inode of this file | u64 change time in ns | u32 CRC-32

A log that has lost its end looks like an older one, and this file tells them apart. It is written after the log, so it
may lag but is never ahead. It fits in one sector, which a disk writes whole or not at all.
"""

import struct
from contextlib import closing
from zlib import crc32

import msgspec

from qmesh.broker.store.disk import IDisk
from qmesh.broker.store.segments import Segment

END_NAME = "log/end"
_FIELDS = struct.Struct("<QQQQ")


class LogEnd(msgspec.Struct, frozen=True):
    base: int = 0
    position: int = 0
    inode: int = 0
    changed_ns: int = 0
    """The change time of the last segment after a clean stop, or else 0."""

    def is_clean_stop_at(self, segment: Segment) -> bool:
        return self.base == segment.base and self.changed_ns != 0

    def is_copied(self, disk: IDisk, last: Segment) -> bool:
        """Whether the files are copies of those that the broker wrote. A copy has another inode or change time."""
        if self.is_clean_stop_at(last) and disk.stat(last.name).changed_ns != self.changed_ns:
            return True
        return disk.stat(END_NAME).inode != self.inode


def read_end(disk: IDisk) -> LogEnd | None:
    """The recorded end, or None if the file is missing, as in a backup, or can't be read."""
    try:
        with closing(disk.open(END_NAME)) as file:
            data = file.read(0, _FIELDS.size + 4)
    except OSError:
        return None
    fields = data[: _FIELDS.size]
    return LogEnd(*_FIELDS.unpack(fields)) if data[_FIELDS.size :] == _checksum(fields) else None


def write_end(disk: IDisk, base: int, position: int, changed_ns: int = 0, sync: bool = True) -> None:
    is_new = False
    try:
        file = disk.open(END_NAME, writable=True)
    except FileNotFoundError:
        file, is_new = disk.create(END_NAME), True
    with closing(file):
        fields = _FIELDS.pack(base, position, disk.stat(END_NAME).inode, changed_ns)
        file.write(0, fields + _checksum(fields))
        if sync or is_new:
            file.sync()
    if is_new:
        disk.sync_folder("log")


def _checksum(fields: bytes) -> bytes:
    return crc32(fields).to_bytes(4, "little")
