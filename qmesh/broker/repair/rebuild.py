"""Makes a damaged store hold what a survey found in it.

It is safe to interrupt. The survey's state becomes the newest checkpoint in one atomic step, before which nothing
that a survey reads has changed. Only then is each damaged segment replaced, by a packed one with the same messages.
"""

from contextlib import closing
from zlib import crc32

from qmesh.broker.repair.salvage import SalvagedSegment, salvage
from qmesh.broker.repair.survey import Survey, Track
from qmesh.broker.store import records
from qmesh.broker.store.checkpoint import save_state
from qmesh.broker.store.disk import IDisk
from qmesh.broker.store.records import Kind
from qmesh.broker.store.recovery import truncate_and_sync_tail
from qmesh.broker.store.segments import HEADER_BYTES, Segment, new_store_id, write_draft

_POSITIONS_SKIPPED = 1 << 32  # more than a segment spans, so that no new message gets the position of a lost one


def rebuild(disk: IDisk, survey: Survey, report: str, track: Track) -> None:
    """Rewrite the store, and keep the damaged files and the report in `aside/`."""
    last = survey.last
    base = max(last.base, last.end, survey.recorded_end.position) + _POSITIONS_SKIPPED
    newest = Segment(base, epoch=last.epoch, store_id=new_store_id())
    for name in track(survey.damaged_names, "Keeping originals"):
        found = salvage(disk, name)
        _keep(disk, f"aside/{found.segment.base:020}-{crc32(found.data):08x}.damaged", found.data)
    _keep(disk, f"aside/{newest.base:020}.report", report.encode())
    disk.sync_folder("aside")
    for name in disk.names("index"):  # they leave out streams that were settled, and may now be live again
        disk.delete(name)
    disk.sync_folder("index")
    disk.sync_folder("log")
    if not last.packed:
        data = salvage(disk, last.name).data
        truncate_and_sync_tail(disk, last, data, len(data) if survey.torn is None else survey.torn.start)

    checkpoint = records.encode_pieces(Kind.CHECKPOINT, newest.base + HEADER_BYTES, save_state(survey.state))
    _install(disk, newest, checkpoint)
    for name in track(survey.damaged_names, "Rewriting"):
        _pack(disk, salvage(disk, name))


def _keep(disk: IDisk, name: str, data: bytes) -> None:
    with closing(disk.create(name)) as file:
        file.append(data)
        file.sync()


def _pack(disk: IDisk, found: SalvagedSegment) -> None:
    old = found.segment
    messages = [found.data[place : place + length] for place, length, _, kind in found.records if kind == Kind.MESSAGE]
    end = max(old.end, (found.records[-1][2] if found.records else old.base) + 1)
    _install(disk, Segment(old.base, packed=True, end=end, epoch=old.epoch), b"".join(messages))


def _install(disk: IDisk, segment: Segment, contents: bytes) -> None:
    write_draft(disk, segment, [contents])
    disk.rename(segment.draft_name, segment.name)
    disk.sync_folder("log")
