"""A follower's data folder. Every call blocks, and is made on the node's disk thread."""

from contextlib import closing, suppress
from typing import Any

from msgspec.structs import replace

from qmesh.broker.store import IDisk, StoreError
from qmesh.broker.store.appender import (
    BALLAST_NAME,
    OUT_OF_SPACE,
    Append,
    Appender,
    DiskFullError,
    Roll,
    segment_bytes_on,
)
from qmesh.broker.store.log_end import read_end, write_end
from qmesh.broker.store.recovery import truncate_and_sync_tail
from qmesh.broker.store.segments import Segment, Segments
from qmesh.replication import messages
from qmesh.replication.checksums import check_records
from qmesh.replication.manifest import survey
from qmesh.replication.member_file import MemberFile, new_id, read_member_file, write_member_file
from qmesh.replication.settings import ReplicationSettings


class BadRequestError(StoreError):
    """The leader sent records that fail their checksums, or that don't fit where the segment ends."""


def is_out_of_space(error: Exception) -> bool:
    return isinstance(error, DiskFullError) or (isinstance(error, OSError) and error.errno in OUT_OF_SPACE)


class Mirror:
    """Carries out a leader's requests. Each is synced before the next begins, so a crash leaves what recovery knows."""

    def __init__(self, disk: IDisk, settings: ReplicationSettings) -> None:
        self.disk = disk
        self.member = MemberFile()
        self._settings = settings
        self._segments = Segments(disk)
        self._appender: Appender | None = None
        self._manifest: messages.Manifest | None = None  # until the folder changes
        self._last = Segment(0)
        self._last_bytes = 0

    def open(self) -> messages.Manifest:
        """Lock the folder and look it over."""
        self.disk.lock()
        try:
            self.member = read_member_file(self.disk)
            return self.survey()
        except BaseException:
            self.disk.unlock()
            raise

    def close(self) -> None:
        self._stop_appending()
        self._manifest = None
        self.disk.unlock()

    def survey(self) -> messages.Manifest:
        """What the folder holds now. If no store could open that, the member gives up its place in the set."""
        if self._manifest is None:
            self._stop_appending()
            self._manifest, is_sound = survey(self.disk)
            if not is_sound and self.member.is_whole and self.member.generation:
                self.renounce()
        return self._manifest

    def describe_full_disk(self) -> str:
        return f"the disk that holds {self.disk.path('log')} is full: free some space"

    def renounce(self) -> None:
        """Take a new identity, which the in-sync set doesn't name, since the folder lacks something."""
        self.save(folder_id=new_id(), is_whole=False)

    def save(self, **changes: Any) -> None:
        member = replace(self.member, **changes)
        try:
            write_member_file(self.disk, member)
        except OSError as error:
            if not is_out_of_space(error):
                raise
            self.disk.delete(BALLAST_NAME)
            write_member_file(self.disk, member)
        self.member = member

    def prepare_to_lead(self, **changes: Any) -> None:
        """Record the epoch, and hand the folder over to the store."""
        recorded = read_end(self.disk)
        if self.member.generation:  # or else a change of owner would look like a restore
            write_end(self.disk, *((recorded.base, recorded.position) if recorded else (0, 0)))
        self.save(**changes)
        self.close()

    def tick(self) -> None:
        """Record how far the log is synced, keep the ballast, and check that the folder is still there."""
        if self._appender is not None:
            self._appender.record_end(sync=False)
            self._appender.free_bytes(wants_ballast=self._last.base > 0)

    def apply(self, request: messages.Request) -> None:
        match request:
            case messages.AppendStep(place, data):
                self._append(place, data)
            case messages.RollStep(segment, checkpoint):
                self._roll(segment, checkpoint)
            case messages.Welcome():
                self._welcome(request)
            case messages.Generation(generation):
                self.save(generation=generation)
            case messages.Truncate(delete, last, size):
                self._truncate(delete, last, size)
            case messages.Piece(segment, place, data, in_place):
                self._write_piece(segment, place, data, segment.name if in_place else segment.draft_name)
            case messages.Install(install, delete):
                self._install(install, delete)
            case messages.IndexPiece(segment, place, data, of_keys):
                self._write_index(segment.key_index_name if of_keys else segment.index_name, place, data)
            case messages.Resume(last):
                self._resume(last)

    def _welcome(self, welcome: messages.Welcome) -> None:
        """The leader has accepted the manifest, so make the folder just what that said, and synced."""
        files, self._manifest = self.survey().files, None
        is_whole = welcome.is_in_sync and self.member.is_whole
        self.save(set_id=welcome.set_id, epoch=welcome.epoch, generation=welcome.generation, is_whole=is_whole)
        if not is_whole:
            write_end(self.disk, 0, 0)
        for name in self.disk.names("log"):
            if name.endswith(".tmp"):
                self.disk.delete(name)
        for last in files[-1:]:
            if not (last.is_damaged or last.segment.packed):
                with closing(self.disk.open(last.segment.name)) as file:
                    data = file.read(0, file.size())
                truncate_and_sync_tail(self.disk, last.segment, data, last.size)

    def _truncate(self, delete: list[Segment], last: Segment, size: int) -> None:
        recorded = read_end(self.disk)
        if recorded is None or recorded.position > last.base + size:
            write_end(self.disk, last.base, last.base + size)
        self._delete(delete)
        self._delete_index(last)
        with closing(self.disk.open(last.name, writable=True)) as file:
            file.truncate(size)
            file.sync()

    def _write_piece(self, segment: Segment, place: int, data: bytes, name: str) -> None:
        self._check(segment, place, data)
        if name == segment.name:
            self._delete_index(segment)
        with closing(self.disk.open(name, writable=True) if place else self.disk.create(name)) as file:
            file.write(place, data)
            file.sync()

    def _install(self, install: list[Segment], delete: list[Segment]) -> None:
        for segment in install:
            self._delete_index(segment)
            self.disk.rename(segment.draft_name, segment.name)
            self.disk.sync_folder("log")
        self._delete(delete)

    def _delete(self, segments: list[Segment]) -> None:
        for segment in segments:
            self._segments.delete([segment])
            self.disk.sync_folder("log")

    def _delete_index(self, segment: Segment) -> None:
        """For good, since an index of another length of the same segment would pass for a sound one."""
        self.disk.delete(segment.index_name)
        self.disk.delete(segment.key_index_name)
        self.disk.sync_folder("index")

    def _write_index(self, name: str, place: int, data: bytes) -> None:
        with suppress(OSError), closing(self.disk.open(name, True) if place else self.disk.create(name)) as file:
            file.write(place, data)  # an index that is missing or cut short is rebuilt

    def _resume(self, last: Segment) -> None:
        self._delete_index(last)
        self._segments = Segments(self.disk)
        segment_bytes = segment_bytes_on(self.disk.space().total_bytes, self._settings.segment_bytes)
        self._appender = Appender(self._segments, segment_bytes, self._settings.reserve_bytes)
        self._appender.resume(last)
        self._last, self._last_bytes = last, self._segments.size(last)
        if not self.member.is_whole:
            self.save(is_whole=True)

    def _append(self, place: int, data: bytes) -> None:
        if self._appender is None or place != self._last_bytes:
            raise BadRequestError(f"the leader sent byte {place} of {self._last.name}, which has {self._last_bytes}")
        self._check(self._last, place, data)
        self._appender.write(Append((data,)))
        self._last_bytes += len(data)

    def _roll(self, segment: Segment, checkpoint: bytes) -> None:
        if self._appender is None or segment.base != self._last.base + self._last_bytes:
            raise BadRequestError(f"the leader sent {segment.name}, which doesn't follow {self._last.name}")
        self._appender.write(Roll(segment, (checkpoint,)))
        self._last, self._last_bytes = segment, self._segments.size(segment)

    def _check(self, segment: Segment, place: int, data: bytes) -> None:
        sound_bytes, _ = check_records(segment, place, data)
        if sound_bytes < len(data):
            raise BadRequestError(f"the leader sent a damaged record for byte {place + sound_bytes} of {segment.name}")

    def _stop_appending(self) -> None:
        if self._appender is not None:
            self._appender.close()
            self._appender = None
