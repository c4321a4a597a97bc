"""Pulls, which wait at the end of a queue until a message comes."""

from collections import defaultdict
from typing import Final

import msgspec

from qmesh.broker import AccessRefusedError, Broker, DelayedCall, Entry, Partition
from qmesh.protocols.formats import ROCKETMQ
from qmesh.protocols.rocketmq.server.catalog import Catalog, check_perm
from qmesh.protocols.rocketmq.server.connection import Connection
from qmesh.protocols.rocketmq.server.filters import FilterText, compile_filter
from qmesh.protocols.rocketmq.server.groups import Member
from qmesh.protocols.rocketmq.server.members import Members
from qmesh.protocols.rocketmq.server.offsets import Offsets
from qmesh.protocols.rocketmq.server.payload import join_records, properties_of
from qmesh.protocols.rocketmq.server.requests import LOADING_BYTES, Handlers
from qmesh.protocols.rocketmq.server.requirements import REQUIREMENTS
from qmesh.protocols.rocketmq.server.sessions import as_refusal
from qmesh.protocols.rocketmq.wire.bodies import Long
from qmesh.protocols.rocketmq.wire.codes import Perm, PullFlag, Request, Response
from qmesh.protocols.rocketmq.wire.errors import Malformed, Refusal, quoted
from qmesh.protocols.rocketmq.wire.frames import Command

PULLS_MAX: Final = 10_000
BROKER_PULLS_MAX: Final = 250_000
"""A pull counts once more for each KiB of its filter."""
WAIT_MS_MAX: Final = 60_000
COUNT_MAX: Final = 1024
BYTES_MAX: Final = 1024 * 1024

_FILTERED_COUNT: Final = 256
# Once a pull has passed over messages it ends soon, so that the group's offset can pass them too.
_PASSED_WAIT_MS: Final = 100
_FORMAT: Final = ROCKETMQ.id


class _Header(msgspec.Struct, rename="camel", gc=False):
    consumer_group: str
    topic: str
    queue_id: Long
    queue_offset: Long
    max_msg_nums: Long
    sys_flag: Long
    max_msg_bytes: Long = BYTES_MAX
    commit_offset: Long = -1
    suspend_timeout_millis: Long = 0
    sub_version: Long = 0
    expression_type: str = ""
    subscription: str = ""


class Pulling:
    def __init__(self, broker: Broker, catalog: Catalog, members: Members, offsets: Offsets) -> None:
        self.broker = broker
        self.offsets = offsets
        self._catalog = catalog
        self._members = members
        self.pulls: defaultdict[Connection, set[Pull]] = defaultdict(set)
        self.pull_weight = self.message_count = 0
        self.handlers: Handlers = {Request.PULL_MESSAGE: self._pull, Request.LITE_PULL_MESSAGE: self._pull}
        offsets.on_reset = self._wake_reset

    def disconnect(self, connection: Connection) -> None:
        for pull in list(self.pulls.get(connection, ())):
            pull.end()
        self.pulls.pop(connection, None)

    def review(self, connection: Connection) -> None:
        """Refuse the waiting pulls that its user could no longer make."""
        for pull in list(self.pulls.get(connection, ())):
            pull.review()

    def _wake_reset(self) -> None:
        for pull in [pull for pulls in self.pulls.values() for pull in pulls]:
            if (pull.group, pull.partition) in self.offsets.resets:
                pull.advance()

    def _pull(self, connection: Connection, request: Command) -> None:
        try:
            header = msgspec.convert(request.fields, _Header, strict=False)
        except msgspec.ValidationError as error:
            raise Malformed(f"the header of a pull can't be read: {error}") from None
        group, topic = self._catalog.group(header.consumer_group), self._catalog.topic(header.topic)
        partition = topic.partition(header.queue_id)
        check_perm(topic, Perm.READ)
        live = self._members.consumer_groups.get(group.group_name)
        member = live.members.get(connection) if live else None
        is_broadcast = member is not None and not member.shares_queues
        if not group.consume_enable or (is_broadcast and not group.consume_broadcast_enable):
            raise Refusal(
                Response.NO_PERMISSION, f"the group {group.group_name} may not consume: enable it with updateSubGroup"
            )
        if member and member.conflict:
            raise Refusal(Response.SUBSCRIPTION_NOT_LATEST, member.conflict)
        if header.sys_flag & PullFlag.SUBSCRIPTION:
            wanted = header.expression_type, header.subscription
        else:
            wanted = _filter_of(member or (live.subscribers.get(topic.name) if live else None), header)
        if connection.pull_weight >= PULLS_MAX:
            raise Refusal(Response.SYSTEM_BUSY, f"this connection has {PULLS_MAX} pulls waiting, which is the limit")
        if self.pull_weight >= BROKER_PULLS_MAX:
            raise Refusal(Response.SYSTEM_BUSY, f"the broker has {BROKER_PULLS_MAX} pulls waiting, which is the limit")
        pull = Pull(self, connection, request, header, partition, wanted)
        if header.sys_flag & PullFlag.COMMIT_OFFSET:
            self.offsets.commit(group.group_name, partition, header.commit_offset)
        else:
            self.offsets.follow_filter(group.group_name, partition)
        if is_broadcast and pull.offset <= partition.end:
            partition.mark_read(pull.offset)
        self.pulls[connection].add(pull)
        self.pull_weight += pull.weight
        connection.pull_weight += pull.weight
        pull.advance()


def _filter_of(member: Member | None, header: _Header) -> FilterText:
    subscription = member.subscriptions.get(header.topic) if member else None
    if subscription is None:
        raise Refusal(
            Response.SUBSCRIPTION_NOT_EXIST,
            f"no heartbeat has told the group's subscription to {quoted(header.topic)} yet",
        )
    if subscription.sub_version < header.sub_version:
        raise Refusal(Response.SUBSCRIPTION_NOT_LATEST, "no heartbeat has told the newest subscription yet")
    return subscription.expression_type or "", subscription.sub_string


class Pull:
    """One request, from its arrival to its answer. It may wait, so it keeps little of what could be large."""

    def __init__(
        self,
        pulling: Pulling,
        connection: Connection,
        request: Command,
        header: _Header,
        partition: Partition,
        wanted: FilterText,
    ) -> None:
        self._pulling = pulling
        self._connection = connection
        self._request = Command(request.code, opaque=request.opaque, flag=request.flag, binary=request.binary)
        self._flags = header.sys_flag
        self.group = header.consumer_group
        self.partition = partition
        self._wanted = wanted if compile_filter(*wanted) else None  # The text is far smaller than the filter.
        self.weight = 1 + len(wanted[1]) // 1024
        self._wait_ms = min(header.suspend_timeout_millis, WAIT_MS_MAX) if header.sys_flag & PullFlag.SUSPEND else 0
        self.offset = self._asked_offset = header.queue_offset
        self._count_max = min(max(header.max_msg_nums, 1), COUNT_MAX)
        self._bytes_max = min(max(header.max_msg_bytes, 1), BYTES_MAX)
        self._call: DelayedCall | None = None
        self._is_reading = self._has_ended = False

    def advance(self) -> None:
        """Answer, read or wait, whichever is next."""
        if self._is_reading or self._has_ended:
            return
        partition, connection, resets = self.partition, self._connection, self._pulling.offsets.resets
        if not connection.has_room:
            connection.waiters[self.advance] = None
        elif resets and (offset := resets.pop((self.group, partition), self._asked_offset)) != self._asked_offset:
            self._answer(Response.PULL_OFFSET_MOVED, offset)
        elif partition.topic.deleted:
            self._fail(Refusal(Response.TOPIC_NOT_EXIST, f"{partition.topic} was deleted"))
        elif self.offset < partition.first:
            self._answer(Response.PULL_OFFSET_MOVED, partition.first)
        elif self.offset > partition.end:
            # A queue that still has its first message may have been made anew, and all of it is unread.
            self._answer(Response.PULL_OFFSET_MOVED, partition.end if partition.first else 0)
        elif self.offset < partition.end:
            self._is_reading = True
            connection.begin_work(LOADING_BYTES)
            count = max(self._count_max, _FILTERED_COUNT) if self._wanted else self._count_max
            partition.read(self.offset, count, self._bytes_max, self._loaded, self._not_loaded)
        elif self._wait_ms > 0:
            partition.wait(self.advance)
            self._call = self._call or self._pulling.broker.scheduler.call_background(self._wait_ms, self._stop_waiting)
        else:
            has_moved = self.offset != self._asked_offset
            self._answer(Response.PULL_RETRY_IMMEDIATELY if has_moved else Response.PULL_NOT_FOUND, self.offset)

    def review(self) -> None:
        fields = {"topic": self.partition.topic.name, "consumerGroup": self.group, "sysFlag": str(self._flags)}
        try:
            for rule in REQUIREMENTS[self._request.code]:
                rule(self._connection, Command(self._request.code, fields))
        except AccessRefusedError as error:
            self._fail(error)

    def end(self) -> None:
        self._has_ended = True
        self._pulling.pulls[self._connection].remove(self)
        self._pulling.pull_weight -= self.weight
        self._connection.pull_weight -= self.weight
        self._connection.waiters.pop(self.advance, None)
        if self._call:
            self._call.cancel()
            self.partition.stop_waiting(self.advance)

    def _stop_waiting(self) -> None:
        self._wait_ms = 0
        self.advance()

    def _loaded(self, entries: list[Entry]) -> None:
        self._is_reading = False
        self._connection.end_work(LOADING_BYTES)
        if self._has_ended:
            return
        partition, wanted = self.partition, self._wanted and compile_filter(*self._wanted)
        if entries:
            self.offset = entries[-1][0] + 1
        else:  # Retention, a repair or a replay has removed the messages here.
            self.offset = min([*partition.stream.live_offsets(self.offset + 1, 1), partition.end])
        if [message for _, message in entries if message.format != _FORMAT]:
            entries = [(offset, self._pulling.broker.codecs.convert(message, _FORMAT)) for offset, message in entries]
        if taken := self._pulling.offsets.holds.taken(self.group, partition):
            entries = [(offset, message) for offset, message in entries if not taken(offset, properties_of(message))]
        if wanted:
            entries = [entry for entry in entries if wanted(properties_of(entry[1]))]
            if len(entries) > self._count_max:
                self.offset = entries[self._count_max][0]
                del entries[self._count_max :]
        if entries:
            self._pulling.message_count += len(entries)
            self._pulling.broker.traffic.delivered += len(entries)
            body = join_records(entries, partition.topic.name, partition.index, self._connection.packed_store_host)
            self._answer(Response.SUCCESS, self.offset, body)
        elif self.offset < partition.end:
            self._answer(Response.PULL_RETRY_IMMEDIATELY, self.offset)
        else:
            if self._wait_ms > _PASSED_WAIT_MS:
                if self._call:
                    self._call.cancel()
                self._call, self._wait_ms = None, _PASSED_WAIT_MS
            self.advance()

    def _not_loaded(self, error: Exception) -> None:
        self._connection.end_work(LOADING_BYTES)
        if not self._has_ended:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        self.end()
        self._connection.refuse(self._request, as_refusal(error))

    def _answer(self, code: int, next_offset: int, body: bytes = b"") -> None:
        self.end()
        fields = {
            "nextBeginOffset": str(next_offset),
            "minOffset": str(self.partition.first),
            "maxOffset": str(self.partition.end),
            "suggestWhichBrokerId": "0",
        }
        self._connection.answer(self._request, self._request.reply(code, fields, body))
