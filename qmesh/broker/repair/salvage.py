"""Reads a segment that may be damaged anywhere, and finds every record that is still sound."""

import errno
import re
from contextlib import closing
from zlib import crc32

import attrs

from qmesh.broker.store import records
from qmesh.broker.store.disk import IDisk, IFile
from qmesh.broker.store.errors import DamageError
from qmesh.broker.store.records import HEADER, Kind
from qmesh.broker.store.recovery import was_synced
from qmesh.broker.store.segments import HEADER_BYTES, Segment, base_of, read_header, segment_names

Record = tuple[int, int, int, int]
"""place, length, position, kind"""

_BLOCK_BYTES = 4096
_HEADER_END = re.compile(rb"\x00[%c-%c]" % (min(Kind), max(Kind)))  # the top byte of a position, then a kind


@attrs.define
class SalvagedSegment:
    segment: Segment
    """Its header. If that is damaged, this is a guess from the records."""
    data: bytes
    records: list[Record]
    gaps: list[range]
    """The places that can't be read."""
    torn_at: int | None = None
    """Where the write that a crash interrupted begins. Nothing from there on is among the records and gaps."""

    def leave_out_torn_tail(self, synced_position: int) -> None:
        """Drop the records and gaps of a write that a crash interrupted. Call it only for the last segment."""

        def is_synced(place: int) -> bool:
            return self.segment.base + place < synced_position or was_synced(self.segment, self.data, place)

        unsynced = (gap.start for gap in self.gaps if not is_synced(gap.start))
        end = next((place for place in unsynced if place > HEADER_BYTES), len(self.data))
        for place, _, _, kind in reversed(self.records):
            if place < end and kind in (Kind.BEGIN, Kind.END, Kind.SYNCED):
                if kind == Kind.BEGIN and not is_synced(place):
                    end = place
                break
        if end < len(self.data):
            self.torn_at = end
            self.records = [record for record in self.records if record[0] < end]
            self.gaps = [gap for gap in self.gaps if gap.start < end]


def salvage(disk: IDisk, name: str) -> SalvagedSegment:
    with closing(disk.open(name)) as file:
        data = _read(file, 0, file.size())
    try:
        return _find_records(read_header(disk, name), data)
    except DamageError:
        pass
    except OSError as error:
        if error.errno != errno.EIO:
            raise
    base = base_of(name)
    # Records that strayed here from a later file must not make this one seem to replace the files in between.
    next_base = min((base_of(other) for other in segment_names(disk) if other > name), default=2**56)
    found = _find_records(Segment(base), data)
    if found.records:
        view = memoryview(data)
        salts = (records.decode(view, place, length) for place, length, _, kind in found.records if kind == Kind.SYNCED)
        found.segment = Segment(base, salt=next(salts, found.segment.salt))
    elif (packed := _find_records(Segment(base, packed=True, end=next_base), data)).records:
        found = attrs.evolve(packed, segment=Segment(base, packed=True, end=packed.records[-1][2] + 1))
    found.gaps.insert(0, range(HEADER_BYTES))
    return found


def _read(file: IFile, place: int, size: int) -> bytes:
    """Read part of a file, with zeros in place of any block that the drive can't read."""
    try:
        return file.read(place, size)
    except OSError as error:
        if error.errno != errno.EIO:
            raise
    if size <= _BLOCK_BYTES:
        return bytes(size)
    return b"".join(_read(file, at, min(_BLOCK_BYTES, size - at)) for at in range(0, size, _BLOCK_BYTES))


def _find_records(segment: Segment, data: bytes) -> SalvagedSegment:
    found = SalvagedSegment(segment, data, [], [])
    view = memoryview(data)
    place = HEADER_BYTES
    while place < len(data):
        if (record := _record_at(found, view, place)) is not None:
            found.records.append(record)
            place += record[1]
        else:
            found.gaps.append(range(place, _next_record(found, view, place)))
            place = found.gaps[-1].stop
    if not segment.packed and len(data) == HEADER_BYTES:
        found.gaps.append(range(HEADER_BYTES, HEADER_BYTES))  # where its checkpoint should be
    return found


def _belongs(found: SalvagedSegment, place: int, position: int) -> bool:
    segment = found.segment
    if not segment.packed:
        return position == segment.base + place
    return (found.records[-1][2] if found.records else segment.base) < position < segment.end


def _record_at(found: SalvagedSegment, data: memoryview, place: int) -> Record | None:
    if place + HEADER.size > len(data) or not _belongs(found, place, HEADER.unpack_from(data, place)[2]):
        return None
    checked = records.check(data, place)
    return None if checked is None else (place, *checked)


def _next_record(found: SalvagedSegment, data: memoryview, damaged: int) -> int:
    places = (match.end() - HEADER.size for match in _HEADER_END.finditer(data, damaged + HEADER.size))
    place = next((place for place in places if _record_at(found, data, place)), len(data))
    if place == len(data):
        return place
    # A message's body can imitate a record, so believe the damaged record's length unless that is what was damaged.
    crc, length, position, _ = HEADER.unpack_from(data, damaged)
    end = damaged + length
    if end > place and _belongs(found, damaged, position) and (end == len(data) or _record_at(found, data, end)):
        corrected = (place - damaged).to_bytes(4, "little") + data[damaged + 8 : place]
        return place if crc32(corrected) == crc else end
    return place
