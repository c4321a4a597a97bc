"""Commits that are too much work for one turn of the loop.

Such a commit first writes its messages, in slices, to a stream of its own. One small atomic group then decides it and
applies its acks. After that, each slice of messages moves to its queues in an atomic group. A start drops the commits
that were not decided, and goes on with the rest.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace
from twisted.logger import Logger

from qmesh.broker.errors import AccessRefusedError, BrokerError, NotFoundError
from qmesh.broker.messages.message import Message
from qmesh.broker.routing.publisher import NotRouted, Outcome, PublishAddress
from qmesh.broker.runtime.context import READ_RETRY_MS, RETRY_MS, Context
from qmesh.broker.runtime.quotas import Quota
from qmesh.broker.store import Entry, Stream, Table, TableRow
from qmesh.broker.virtual_host import VirtualHost
from qmesh.net.fairness import Share

_log = Logger()
SLICE_COUNT = 1024
SLICE_BYTES = 1 << 20
_FLAGS = ("\0tx", "\0tx m", "\0tx i", "\0tx mi")  # with `mandatory` and `immediate`

Publish = tuple[Any, Message]
"""A message with its `PublishAddress`, or with a protocol's own object that has those fields."""
PublishMany = Callable[[Iterable[Publish], NotRouted[Any]], int]
Release = Callable[[Iterable[Publish], PublishMany], object]
"""Passes some messages of a commit to the function given. A protocol's also returns the unroutable ones."""


class CommitRow(TableRow):
    virtual_host: str
    is_decided: bool


COMMITS = Table("commits", tuple[int], CommitRow)  # by the id of its stream


def release_quietly(publishes: Iterable[Publish], publish_many: PublishMany) -> None:
    publish_many(publishes, lambda *_: None)


class LargeCommit:
    def __init__(self, context: Context, host: VirtualHost, stream: Stream, under_way: set["LargeCommit"]) -> None:
        self._context = context
        self._store = context.store
        self.host = host
        self.quotas: Sequence[Quota] = ()
        """Those toward which its messages count."""
        self.stream = stream
        self._under_way = under_way
        self._share = Share()
        self._in_memory: deque[Publish] = deque()  # the first of the stream's live entries
        self._release: Release = release_quietly
        self._done: Callable[[], object] = lambda: None
        under_way.add(self)

    def next_turn(self, step: Callable[[], object]) -> None:
        """Call `step` after other clients' work, and once the disk has caught up, unless the commit has ended."""

        def run() -> None:
            if self in self._under_way:
                step()

        defer = partial(self._context.loop.fair_queue.defer, self._share, run)
        if self._store.congested:
            self._store.when_synced(defer, lambda _: defer())
        else:
            defer()

    def write(self, publishes: list[Publish]) -> None:
        self._store.append_all([self.stream], [_wrap(*each) for each in publishes], self._context.scheduler.now_ms())
        self._in_memory += publishes

    def decide(self, settle: Callable[[], object], release: Release, done: Callable[[], object]) -> None:
        """From here on it can't be undone. `done` is called once every message has been released."""
        self._release, self._done = release, done
        self.next_turn(self.work)
        with self._store.atomic():
            self._store.put(COMMITS, (self.stream.id,), CommitRow(self.host.name, is_decided=True))
            settle()

    def abandon(self) -> None:
        """The client has gone. A decided commit goes on from the disk, since no connection answers for its memory."""
        self._in_memory, self._release, self._done = deque(), release_quietly, lambda: None
        if self in self._under_way and not self._store.table(COMMITS)[self.stream.id,].is_decided:
            self.drop()

    def drop(self) -> None:
        self._under_way.remove(self)
        with self._store.atomic():
            self._store.delete(COMMITS, (self.stream.id,))
            self._store.drop_stream(self.stream)

    def work(self) -> None:
        """Take the next step in releasing the messages."""
        if not self.stream.live_count:
            self.drop()
            self._done()
        elif not self._in_memory:
            offsets = list(self.stream.live_offsets(0, SLICE_COUNT))
            self._store.read(self.stream, offsets, SLICE_BYTES, self._loaded, self._read_failed)
        elif self._store.congested:
            self.next_turn(self.work)
        elif self._context.can_move(len(self._in_memory[0][1].payload)):
            self.next_turn(self.work)
            self._release_slice()
        else:
            self._context.scheduler.call_later(RETRY_MS, partial(self.next_turn, self.work))

    def _loaded(self, entries: list[Entry]) -> None:
        self._in_memory.extend(_unwrap(envelope) for _, envelope in entries)
        self.next_turn(self.work)

    def _read_failed(self, error: Exception) -> None:
        if self in self._under_way:
            _log.critical("The messages of a commit have stopped: {error}", error=error)
            self._context.scheduler.call_later(READ_RETRY_MS, partial(self.next_turn, self.work))

    def _release_slice(self) -> None:
        waiting, count_before = self._in_memory, len(self._in_memory)
        with self._store.atomic():
            try:
                self._release(take_slice(waiting, min(SLICE_BYTES, self._store.room_bytes)), self._publish_many)
            finally:
                self._store.settle(self.stream, self.stream.live_offsets(0, count_before - len(waiting)))

    def _publish_many(self, publishes: Iterable[Publish], not_routed: NotRouted[Any]) -> int:
        """It is too late to refuse a message. So one that would be is treated like a delayed message that is due."""

        def report(index: int, address: Any, message: Message, outcome: Outcome | BrokerError) -> None:
            if isinstance(outcome, NotFoundError | AccessRefusedError):  # its exchange has gone
                not_routed(index, address, message, Outcome.UNROUTABLE)
            elif isinstance(outcome, BrokerError):
                message.position = self._store.position
                self.host.release_delayed(message, address.exchange, [address.routing_key, *message.extra_keys])
            else:
                not_routed(index, address, message, outcome)

        with self.host.charging(self.quotas):
            return self.host.publish_many(publishes, report, may_stop=True, may_refuse=False)


class LargeCommits:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._under_way: set[LargeCommit] = set()

    def begin(self, host: VirtualHost) -> LargeCommit:
        store = self._context.store
        with store.atomic():
            stream = store.create_stream(durable=True)
            store.put(COMMITS, (stream.id,), CommitRow(host.name, is_decided=False))
        return LargeCommit(self._context, host, stream, self._under_way)

    def start(self, host_named: Callable[[str], VirtualHost]) -> None:
        store = self._context.store
        for (stream_id,), row in list(store.table(COMMITS).items()):
            commit = LargeCommit(self._context, host_named(row.virtual_host), store.streams[stream_id], self._under_way)
            if row.is_decided:
                commit.next_turn(commit.work)
            else:
                commit.drop()

    def drop_all(self, host: VirtualHost) -> None:
        for commit in [each for each in self._under_way if each.host is host]:
            commit.drop()

    def stop(self) -> None:
        self._under_way.clear()


def take_slice(waiting: deque[Publish], bytes_max: int = SLICE_BYTES) -> Iterator[Publish]:
    """Remove messages one by one, as they are asked for. The first may be of any size."""
    for index in range(min(len(waiting), SLICE_COUNT)):
        bytes_max -= len(waiting[0][1].payload)
        if index and bytes_max < 0:
            return
        yield waiting.popleft()


def is_envelope(message: Message) -> bool:
    """Whether a stored message is the copy that a commit kept until it was released."""
    return bool(message.extra_keys) and message.extra_keys[0] in _FLAGS


def _wrap(address: Any, message: Message) -> Message:
    """The address goes among the keys, which are stored beside the payload."""
    flags = _FLAGS[address.mandatory + 2 * address.immediate]
    return replace(message, extra_keys=(flags, address.exchange, address.routing_key, *message.extra_keys))


def _unwrap(envelope: Message) -> Publish:
    flags, exchange, key = envelope.extra_keys[:3]
    address = PublishAddress(exchange, key, mandatory="m" in flags, immediate="i" in flags)
    return address, replace(envelope, extra_keys=envelope.extra_keys[3:])
