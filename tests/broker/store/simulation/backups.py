"""Backups that are taken while clients and compaction go on."""

import io
import tarfile
from functools import partial

import attrs

from tests.broker.store.simulation.audit import unreadable
from tests.broker.store.simulation.model import Snapshot


@attrs.frozen
class Backup:
    archive: bytes
    snapshot: Snapshot
    offset_floor: int

    def unpack(self, disk):
        with tarfile.open(fileobj=io.BytesIO(self.archive), mode="r:") as archive:
            for member in archive:
                if member.isfile():
                    disk.plant(member.name, archive.extractfile(member).read())


def take_backup(store, model, done):
    """Each piece is a job of its own, so compaction may run between any two."""
    end_snapshot, pieces = model.start_snapshot(), []

    def pinned(pin):
        snapshot = end_snapshot()
        store.archive(pin, 0, lambda archive: read(pin, snapshot, iter(archive)), unreadable)

    def read(pin, snapshot, unread):
        store.in_background(partial(next, unread, b""), partial(add, pin, snapshot, unread), unreadable)

    def add(pin, snapshot, unread, piece):
        pieces.append(piece)
        if piece:
            read(pin, snapshot, unread)
        else:
            store.unpin(pin)
            done(Backup(b"".join(pieces), snapshot, store.offset_floor))

    store.pin(pinned)
