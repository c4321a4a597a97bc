"""What a store asks of its replicas, and the epochs by which they judge whose log is whole."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol, cast

from qmesh.broker.store.appender import Append, Roll
from qmesh.broker.store.errors import DamageError, FailedError
from qmesh.broker.store.key_indexer import KeyIndexer
from qmesh.broker.store.segments import Segments
from qmesh.broker.store.tables import Table

MEMBER_NAME = "log/member"
"""A folder that has this file belongs to a replica set."""
EPOCHS: Table[tuple[int], int] = Table("epochs", cast(Any, tuple[int]), int)  # the position at which each began
EPOCHS_KEPT = 256


class ReplicatedStore(Protocol):
    """The store as its replicas see it."""

    segments: Segments
    key_indexer: KeyIndexer

    @property
    def id(self) -> int: ...

    @property
    def epochs(self) -> Mapping[tuple[int], int]: ...

    @property
    def synced_position(self) -> int: ...

    def fail(self, error: FailedError) -> None: ...

    def request_batch(self) -> None: ...

    def set_shortage(self, reason: str | None) -> None: ...


class Replicas(Protocol):
    """The other copies of a store, for one epoch. Each call is made on the core's loop, and calls back later."""

    epoch: int

    def start(self, store: ReplicatedStore, done: Callable[[], None]) -> None:
        """Call back once they have the log as it was recovered, with this epoch's first checkpoint."""

    def replicate(self, step: Append | Roll, end: int) -> None:
        """Send the one step that is in flight, as the store starts to write it."""

    def commit(self, done: Callable[[], None]) -> None:
        """The store has synced that step. Call back, perhaps at once, when enough replicas have too."""

    def mirror_compaction(self, done: Callable[[], None]) -> None:
        """Call back once they have the files that compaction made, on which later records may rely."""

    def damage_found(self, error: DamageError) -> None:
        """A read has failed, and another copy may be sound."""
