"""Why a store can't be used. Each message names the cause and the cure."""

from qmesh.broker.errors import BlockedError


class StoreError(Exception):
    """The store can't be opened, read or written."""


class FailedError(StoreError, BlockedError):
    """The store writes nothing more, so what was not yet synced never will be."""


class FencedError(FailedError):
    """The store writes nothing more, because its node no longer leads. Nothing is wrong with it."""


class LockedError(StoreError):
    """Another broker has the data folder."""


class FormatError(StoreError):
    """The store was written by a newer qmesh."""


class DamageError(StoreError):
    """Data that was once synced no longer reads back."""

    def __init__(self, path: str, place: int, what: str) -> None:
        super().__init__(
            f"{path} is damaged at byte {place}: {what}. Restore it from a backup, "
            "or stop the broker and run `qmesh repair` on the data folder to salvage what is readable"
        )
        self.path = path
        self.place = place
