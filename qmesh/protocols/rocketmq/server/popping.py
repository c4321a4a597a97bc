"""POP requests: popping, acknowledging, changing invisibility, and waiting for messages.

A client builds each message's receipt handle, `POP_CK`, from the header of the answer, and quotes it as `extraInfo`:

    first offset | popTime | invisibleTime | reviveQid | retry marker | broker | queue id | offset

qmesh has no revive queues, so `reviveQid` carries the handle's token.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import groupby
from typing import Final, TypeVar

import msgspec
from msgspec.structs import replace
from twisted.internet.defer import CancelledError, Deferred, gatherResults
from twisted.python.failure import Failure

from qmesh import topic_names
from qmesh.broker import Broker, BrokerError, Message
from qmesh.broker.groups.receipts import Popped, ReceiptHandle
from qmesh.broker.topics.errors import BusyError, InvalidHandleError
from qmesh.broker.topics.filters import parse_filter
from qmesh.protocols.rocketmq.server.connection import Connection
from qmesh.protocols.rocketmq.server.json_bodies import body_of
from qmesh.protocols.rocketmq.server.payload import (
    join_records,
    properties_of,
    to_message,
    to_record,
    with_reconsume_times,
)
from qmesh.protocols.rocketmq.server.requests import Handlers
from qmesh.protocols.rocketmq.server.server_connection import as_refusal
from qmesh.protocols.rocketmq.wire.bodies import BatchAck, BatchAcks, Long
from qmesh.protocols.rocketmq.wire.codes import Request, Response
from qmesh.protocols.rocketmq.wire.errors import Malformed, Refusal
from qmesh.protocols.rocketmq.wire.fastjson import decode_body
from qmesh.protocols.rocketmq.wire.frames import Command
from qmesh.protocols.rocketmq.wire.properties import Property

BATCH_ACKS_MAX: Final = 4096

_FROM_FIRST: Final = 0
_DEFAULT_RETRIES_MAX: Final = 16
_ASK_SECONDS: Final = 5
_NOT_ZERO: Final = re.compile(rb"[^\0]")

T = TypeVar("T")


class _Header(msgspec.Struct, rename="camel", gc=False):
    consumer_group: str
    topic: str
    queue_id: Long
    max_msg_nums: Long
    invisible_time: Long
    poll_time: Long = 0
    init_mode: Long = 1
    exp_type: str = ""
    exp: str = ""
    order: bool = False


class _RunningProperties(msgspec.Struct, rename="camel"):
    max_reconsume_times: Long = -1


class _RunningInfo(msgspec.Struct):
    properties: _RunningProperties


class Popping:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self.handlers: Handlers = {
            Request.POP_MESSAGE: self._pop,
            Request.NOTIFICATION: _notify,
            Request.ACK_MESSAGE: _ack,
            Request.BATCH_ACK_MESSAGE: _ack_batch,
            Request.CHANGE_MESSAGE_INVISIBLETIME: self._change_invisibility,
        }

    def _pop(self, connection: Connection, request: Command) -> None:
        try:
            header = msgspec.convert(request.fields, _Header, strict=False)
        except msgspec.ValidationError as error:
            raise Malformed(f"the header of a pop can't be read: {error}") from None
        group = header.consumer_group
        if group in connection.retries_max or not _is_push_consumer(connection, self._broker, group):
            return self._begin(connection, request, header)
        size = len(request.body) + sum(map(len, request.fields.values()))

        def begin(running_info: Command | Exception) -> None:
            connection.retries_max[group] = _retries_max_in(running_info)
            try:
                if not connection.is_closed:
                    self._begin(connection, request, header)
            except (BrokerError, Refusal) as error:
                connection.refuse(request, as_refusal(error))
            connection.end_work(size)

        # Unlike a pulling consumer, it tells its `maxReconsumeTimes` only when it is asked.
        question = {"consumerGroup": group, "clientId": connection.client_id, "jstackEnable": "false"}
        connection.begin_work(size)
        connection.call(Command(Request.GET_CONSUMER_RUNNING_INFO, question), begin, _ASK_SECONDS)

    def _begin(self, connection: Connection, request: Command, header: _Header) -> None:
        group, name, invisible_ms = header.consumer_group, header.topic, header.invisible_time
        try:
            result = connection.topics.pops.pop(
                connection,
                group,
                name,
                count_max=header.max_msg_nums,
                invisible_ms=invisible_ms,
                wait_ms=header.poll_time,
                wanted=parse_filter(header.exp_type, header.exp),
                index=None if header.queue_id < 0 else header.queue_id,
                ordered=header.order,
                from_first=header.init_mode == _FROM_FIRST,
                with_retries=False,  # These clients pull their group's retry topic.
                retries_max=connection.retries_max.get(group),
            )
        except BusyError as error:
            raise Refusal(Response.POLLING_FULL, str(error)) from None
        _answer_with(
            connection,
            request,
            result,
            lambda asked, popped: self._reply(connection, asked, group, name, invisible_ms, popped),
        )

    def _reply(
        self, connection: Connection, request: Command, group: str, name: str, invisible_ms: int, popped: list[Popped]
    ) -> Command:
        topic = self._broker.topics.get(name)
        rest = sum(
            each.end - at.next_offset for each in (topic.partitions if topic else ()) if (at := each.popped.get(group))
        )
        fields = {"restNum": str(rest)}
        if not popped:
            return request.reply(
                Response.POLLING_TIMEOUT, fields | _lease_fields(self._broker.scheduler.now_ms(), 0, 0)
            )
        fields |= _lease_fields(popped[0].visible_at_ms - invisible_ms, invisible_ms, popped[0].handle.token)
        count_max = _reconsume_times_max(connection, group)
        marker, starts, offsets, parts = int(name.startswith(topic_names.RETRY_PREFIX)), [], [], []
        for index, some in groupby(sorted(popped, key=lambda each: each.handle), lambda each: each.handle.queue_id):
            entries = [(each.handle.offset, _as_delivered(each, count_max)) for each in some]
            starts.append(f"{marker} {index} {entries[0][0]}")
            offsets.append(f"{marker} {index} {','.join([str(offset) for offset, _ in entries])}")
            parts.append(join_records(entries, name, index, connection.packed_store_host))
        fields |= {"startOffsetInfo": ";".join(starts), "msgOffsetInfo": ";".join(offsets)}
        return request.reply(fields=fields, body=b"".join(parts))

    def _change_invisibility(self, connection: Connection, request: Command) -> None:
        """A push consumer asks for this only when it has failed the message."""
        group, name, handle = request.text("consumerGroup"), request.text("topic"), _handle(request)
        pops, invisible_ms = connection.topics.pops, request.integer("invisibleTime")
        if _is_push_consumer(connection, self._broker, group):
            invisible_ms = pops.retry_delay_ms(group, name, handle, invisible_ms, connection.retries_max.get(group))
        now_ms = self._broker.scheduler.now_ms()
        changed = pops.change_invisibility(group, name, handle, invisible_ms)
        _answer_with(
            connection,
            request,
            changed,
            lambda asked, new: asked.reply(fields=_lease_fields(now_ms, invisible_ms, new.token)),
            counts=True,
        )


def _is_push_consumer(connection: Connection, broker: Broker, group: str) -> bool:
    """Other clients that pop don't join their group."""
    live = broker.groups.members.consumer_groups.get(group)
    return live is not None and connection in live.members


def _retries_max_in(running_info: Command | Exception) -> int | None:
    if isinstance(running_info, Command):
        with suppress(Malformed):
            if (count := decode_body(running_info.body, _RunningInfo).properties.max_reconsume_times) >= 0:
                return count
    return None


def _reconsume_times_max(connection: Connection, group: str) -> int | None:
    """The most that a push consumer is shown. At its limit, Java acknowledges an old message that it fails."""
    if group not in connection.retries_max:
        return None
    limit = connection.retries_max[group]
    return max((_DEFAULT_RETRIES_MAX if limit is None else limit) - 1, 0)


def _as_delivered(popped: Popped, count_max: int | None) -> Message:
    message, count = popped.message, popped.attempt - 1
    # A forwarded message has the handle of its earlier delivery, which Java would quote in place of the new one.
    if Property.POP_CHECKPOINT in properties_of(message):
        record = to_record(message)
        record.properties.pop(Property.POP_CHECKPOINT, None)
        message = replace(message, payload=to_message(record).payload)
    return with_reconsume_times(message, count if count_max is None else min(count, count_max))


def _notify(connection: Connection, request: Command) -> None:
    index, group, name = request.integer("queueId"), request.text("consumerGroup"), request.text("topic")
    waited = connection.topics.pops.wait(
        connection, group, name, None if index < 0 else index, request.integer("pollTime", 0)
    )
    _answer_with(connection, request, waited, lambda asked, found: asked.reply(fields={"hasMsg": str(found).lower()}))


def _ack(connection: Connection, request: Command) -> None:
    acked = connection.topics.pops.ack(request.text("consumerGroup"), request.text("topic"), [_handle(request)])
    _answer_with(connection, request, acked, _reply_to_acks, counts=True)


def _ack_batch(connection: Connection, request: Command) -> None:
    pops, acks = connection.topics.pops, body_of(request, BatchAcks).acks
    if len(acks) > BATCH_ACKS_MAX or sum(int.from_bytes(each.bits).bit_count() for each in acks) > BATCH_ACKS_MAX:
        raise Malformed(f"a batch may acknowledge {BATCH_ACKS_MAX} messages at most: split it")
    for each in acks:
        pops.check(each.group, each.topic)
    results = gatherResults([pops.ack(each.group, each.topic, _handles(each)) for each in acks], consumeErrors=True)
    acked = results.addCallbacks(
        lambda lists: [valid for some in lists for valid in some], lambda f: f.value.subFailure
    )
    _answer_with(connection, request, acked, _reply_to_acks, counts=True)


def _reply_to_acks(request: Command, are_valid: list[bool]) -> Command:
    return request.reply() if all(are_valid) else request.reply(Response.NO_MESSAGE, remark=str(InvalidHandleError()))


def _handle(request: Command) -> ReceiptHandle:
    parts = request.text("extraInfo").split(" ", 4)
    token = int(parts[3]) if len(parts) > 4 and len(parts[3]) <= 10 and parts[3].isdecimal() else 0
    return ReceiptHandle(request.integer("queueId"), request.integer("offset"), token)


def _handles(ack: BatchAck) -> Iterator[ReceiptHandle]:
    for found in _NOT_ZERO.finditer(ack.bits):
        start, byte = ack.start_offset + 8 * found.start(), found[0][0]
        yield from (ReceiptHandle(ack.queue_id, start + bit, ack.revive_qid) for bit in range(8) if byte >> bit & 1)


def _lease_fields(pop_time_ms: int, invisible_ms: int, token: int) -> dict[str, str]:
    return {"popTime": str(pop_time_ms), "invisibleTime": str(invisible_ms), "reviveQid": str(token)}


def _answer_with(
    connection: Connection,
    request: Command,
    result: Deferred[T],
    reply: Callable[[Command, T], Command],
    counts: bool = False,
) -> None:
    """Answer once there is a result. One that waits for the disk `counts` against the connection's limit."""
    asked = Command(request.code, opaque=request.opaque, flag=request.flag, binary=request.binary)  # It may wait long.

    def refuse(failure: Failure) -> None:
        if not failure.check(CancelledError):
            connection.refuse(asked, as_refusal(failure.value))  # type: ignore[arg-type]

    answered = result.addCallbacks(lambda value: connection.answer(asked, reply(asked, value)), refuse)
    if counts:
        connection.begin_work()
        answered.addCallback(lambda _: connection.end_work())
