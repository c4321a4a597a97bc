"""Transactional sends: a message is stored at once, and joins its topic only when its producer commits."""

from collections.abc import Callable, Sequence

from msgspec.structs import astuple, replace

from qmesh.broker.errors import LimitError
from qmesh.broker.messages.message import Message
from qmesh.broker.messages.values import check_storable
from qmesh.broker.runtime.context import Context
from qmesh.broker.runtime.quotas import Quota
from qmesh.broker.store import Entry, Stream, Table, TableRow

Failed = Callable[[Exception], None]


class HalfMessageRow(TableRow):
    offset: int
    """In the stream of half messages."""
    time_ms: int
    group: str
    """The producers who can be asked for the verdict."""
    topic: str
    partition: int
    check_after_ms: int | None = None
    """The age at which to start asking, if its producer chose one."""
    check_count: int = 0
    size_bytes: int = 0
    """What it counts toward quotas."""


class HalfMessage(HalfMessageRow, kw_only=True):
    position: int


HALF_MESSAGES = Table("half messages", tuple[int], HalfMessageRow)  # by position


class HalfMessages:
    def __init__(self, context: Context, stream: Stream) -> None:
        self._context = context
        self._store = context.store
        self.stream = stream
        saved = self._store.table(HALF_MESSAGES)
        self.pending = {position: HalfMessage(*astuple(row), position=position) for (position,), row in saved.items()}
        """Those without a verdict, by position, oldest first."""
        self._committing: set[int] = set()
        self._charges: dict[int, Sequence[Quota]] = {}  # by position

    def prepare(
        self, message: Message, group: str, topic: str, partition: int, check_after_ms: int | None = None
    ) -> HalfMessage:
        self._context.alarm.check(len(message.payload))
        if len(self.pending) >= self._context.settings.half_messages_max:
            raise LimitError(f"{len(self.pending)} transactions are open, which is the limit: commit or roll back some")
        check_storable(group=group, topic=topic, partition=partition, check_after_ms=check_after_ms)
        with self._store.atomic():
            offset = self.stream.next_offset
            self._store.append([self.stream], message, self._context.scheduler.now_ms())
            fields = offset, message.time_ms, group, topic, partition, check_after_ms
            half = HalfMessage(*fields, size_bytes=len(message.payload), position=message.position)
            self._save(half)
        return half

    def charge(self, half: HalfMessage, quotas: Sequence[Quota]) -> None:
        """Count it toward quotas until its verdict."""
        if quotas:
            self._charges[half.position] = quotas
            for quota in quotas:
                quota.waiting_bytes += half.size_bytes

    def is_open(self, position: int) -> bool:
        return position in self.pending and position not in self._committing

    def count_check(self, half: HalfMessage) -> None:
        """Record that its producers were asked once more."""
        if self.is_open(half.position):
            self._save(replace(self.pending[half.position], check_count=half.check_count + 1))

    def read(self, half: HalfMessage, done: Callable[[Message | None], None], failed: Failed) -> None:
        """Gives None if it was settled meanwhile."""

        def loaded(entries: list[Entry]) -> None:
            done(entries[0][1] if entries else None)

        self._store.read(self.stream, [half.offset] if half.position in self.pending else [], 1, loaded, failed)

    def commit(self, half: HalfMessage, place: Callable[[Message], None], failed: Failed) -> None:
        """Settle it, atomically with `place`, which publishes it to its topic or to one for those given up.

        Only the first verdict counts. If `place` raises, the transaction stays open and `failed` gets the error.
        """

        def loaded(message: Message | None) -> None:
            assert message is not None
            try:
                with self._store.atomic():
                    place(message)
                    self._end(half)
            except Exception as error:
                give_up(error)

        def give_up(error: Exception) -> None:
            self._committing.discard(half.position)
            failed(error)

        if self.is_open(half.position):
            self._committing.add(half.position)
            self.read(half, loaded, give_up)

    def roll_back(self, half: HalfMessage) -> None:
        """Only the first verdict counts."""
        if self.is_open(half.position):
            with self._store.atomic():
                self._end(half)

    def _save(self, half: HalfMessage) -> None:
        self.pending[half.position] = half
        self._store.put(HALF_MESSAGES, (half.position,), HalfMessageRow(*astuple(half)[:-1]))

    def _end(self, half: HalfMessage) -> None:
        del self.pending[half.position]
        for quota in self._charges.pop(half.position, ()):
            quota.waiting_bytes -= half.size_bytes
        self._committing.discard(half.position)
        self._store.delete(HALF_MESSAGES, (half.position,))
        self._store.settle(self.stream, [half.offset])
