"""Finds out what a member's data folder holds, without changing it."""

from contextlib import closing

from qmesh.broker.store import DamageError, IDisk
from qmesh.broker.store.log_end import read_end
from qmesh.broker.store.recovery import was_synced
from qmesh.broker.store.segments import HEADER_BYTES, Segment, base_of, read_header, segment_names
from qmesh.replication.checksums import check_records
from qmesh.replication.messages import Manifest, SegmentFile


def survey(disk: IDisk) -> tuple[Manifest, bool]:
    """The manifest, and whether the headers and the end of the log are sound. A torn last write is left out."""
    indexes = set(disk.names("index"))
    files = [_describe(disk, name, indexes) for name in segment_names(disk)]
    committed, end = (0, 0), 0
    for file in reversed(files):
        if file.segment.packed or file.is_damaged:
            break
        with closing(disk.open(file.segment.name)) as opened:
            data = opened.read(0, file.size)
        sound_bytes, position = check_records(file.segment, 0, data)
        if file is files[-1]:
            file.is_damaged = sound_bytes <= HEADER_BYTES or was_synced(file.segment, data, sound_bytes)
            file.size, end = sound_bytes, file.segment.base + sound_bytes
        if position:  # a leader writes a SYNCED record only once all before it is committed
            committed = (file.segment.epoch, position)
            break
    recorded = read_end(disk)
    is_cut_short = recorded is not None and recorded.position > end
    return Manifest(files, committed), not (is_cut_short or any(file.is_damaged for file in files))


def _describe(disk: IDisk, name: str, indexes: set[str]) -> SegmentFile:
    try:
        segment = read_header(disk, name)
    except DamageError:
        return SegmentFile(Segment(base_of(name), salt=bytes(8)), 0, is_damaged=True)
    with closing(disk.open(name)) as file:
        return SegmentFile(
            segment, file.size(), segment.index_name in indexes, has_key_index=segment.key_index_name in indexes
        )
