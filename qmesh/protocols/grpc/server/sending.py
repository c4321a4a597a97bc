"""Sends: normal, FIFO, delayed and transactional. Also verdicts on transactions, and the recall of delayed messages."""

import re
from typing import Any, Final

from qmesh import topic_names
from qmesh.broker import Broker, Message, Topic
from qmesh.broker.deferreds import result_of
from qmesh.broker.topics.errors import IllegalMessageError
from qmesh.logs import quoted
from qmesh.protocols.grpc.server.client import Client, producer_group, transaction_id
from qmesh.protocols.grpc.server.errors import OK
from qmesh.protocols.grpc.server.messages import read_message
from qmesh.protocols.grpc.server.methods import OK_RESPONSE, Method, awaiting, end_when_synced, topic_name
from qmesh.protocols.grpc.server.routes import NEW_TOPIC_QUEUES
from qmesh.protocols.grpc.server.transport import Call
from qmesh.protocols.grpc.wire.codes import Code, MessageType, Refusal, TransactionResolution
from qmesh.protocols.grpc.wire.schema import CLASSES, Proto, to_ms
from qmesh.protocols.rocketmq.wire.records import BODY_BYTES_MAX

BATCH_COUNT_MAX: Final = 1024

_REQUEST_BYTES_MAX: Final = BODY_BYTES_MAX + 128 * 1024
_TRANSACTION_ID: Final = re.compile(r"([0-9]{1,18})-([0-9]{1,19})")
_RECALL_HANDLE: Final = re.compile(r"([0-9]{1,18})-(.+)", re.DOTALL)
_VERDICTS: Final[dict[int, bool]] = {TransactionResolution.COMMIT: True, TransactionResolution.ROLLBACK: False}
_Response: Final = CLASSES["SendMessageResponse"]


def body_bytes_max(broker: Broker) -> int:
    return min(broker.settings.message_bytes_max, BODY_BYTES_MAX)


class Sending:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._body_bytes_max = body_bytes_max(broker)
        self.methods = {
            "SendMessage": Method(CLASSES["SendMessageRequest"], self._send, _REQUEST_BYTES_MAX),
            "EndTransaction": Method(CLASSES["EndTransactionRequest"], awaiting(_end_transaction)),
            "RecallMessage": Method(CLASSES["RecallMessageRequest"], awaiting(_recall)),
        }

    def _send(self, client: Client, call: Call, request: Proto) -> None:
        """Store all of a request's messages, or none."""
        broker, sent = self._broker, request.messages
        if not 0 < len(sent) <= BATCH_COUNT_MAX:
            raise Refusal(Code.BAD_REQUEST, f"a send has 1 to {BATCH_COUNT_MAX} messages, and not {len(sent)}")
        name, system = topic_name(sent[0].topic), sent[0].system_properties
        if name.startswith(topic_names.GROUP_TOPIC_PREFIXES):
            raise Refusal(Code.ILLEGAL_TOPIC, f"only the broker sends to {name}")
        kind, message_group = _type_of(system), system.message_group
        messages = self._read(client, name, sent, kind, message_group)
        topic = client.topics.writable(name, NEW_TOPIC_QUEUES)
        index = topic.partition_for(message_group or None).index
        if kind == MessageType.TRANSACTION:
            entries = [self._prepare(client, topic, index, messages[0], system)]
        elif kind == MessageType.DELAY and (due_ms := self._due_ms(system)) is not None:
            topic.publish_at(due_ms, index, messages[0])
            entries = [{"recall_handle": f"{messages[0].position}-{system.message_id}"}]
        else:
            first = self._publish(topic, index, messages)
            entries = [{"offset": offset} for offset in range(first, first + len(messages))]
        response = _Response(status=OK)
        for each, entry in zip(sent, entries, strict=True):
            response.entries.add(status=OK, message_id=each.system_properties.message_id, **entry)
        broker.traffic.published += len(messages)
        end_when_synced(client, call, response.SerializeToString())
        if broker.alarm.congested:
            client.transport.pause()
            broker.when_synced(client.transport.resume, lambda _: client.transport.resume())

    def _read(self, client: Client, name: str, sent: Proto, kind: int, message_group: str) -> list[Message]:
        messages: list[Message] = []
        cluster, size = self._broker.settings.cluster, 0
        for each in sent:
            if messages:
                if kind in (MessageType.DELAY, MessageType.TRANSACTION):
                    raise Refusal(Code.BAD_REQUEST, "a delayed or transactional message must be sent on its own")
                system = each.system_properties
                if (each.topic.name, _type_of(system), system.message_group) != (name, kind, message_group):
                    raise Refusal(Code.BAD_REQUEST, "the messages of a send must share a topic, type and message group")
            messages.append(read_message(each, name, cluster, client.packed_host, self._body_bytes_max))
            if (size := size + messages[-1].body_bytes) > self._body_bytes_max:
                raise Refusal(
                    Code.PAYLOAD_TOO_LARGE, f"a send's bodies may have {self._body_bytes_max} bytes: split it"
                )
        return messages

    def _publish(self, topic: Topic, index: int, messages: list[Message]) -> int:
        if len(messages) == 1:
            return topic.publish_all(index, messages)
        with self._broker.atomic():
            return topic.publish_all(index, messages)

    def _prepare(self, client: Client, topic: Topic, index: int, message: Message, system: Proto) -> dict[str, Any]:
        check_after_ms = to_ms(system.orphaned_transaction_recovery_duration) or None
        half = client.topics.prepare(client, client.produce(topic.name), topic.name, index, message, check_after_ms)
        return {"offset": half.offset, "transaction_id": transaction_id(half)}

    def _due_ms(self, system: Proto) -> int | None:
        """None if the time has passed."""
        scheduler = self._broker.scheduler
        due_ms = scheduler.from_client(to_ms(system.delivery_timestamp))
        try:
            return self._broker.topics.due_after(due_ms - scheduler.now_ms()) and due_ms
        except IllegalMessageError as error:
            raise Refusal(Code.ILLEGAL_DELIVERY_TIME, str(error)) from None


def _type_of(system: Proto) -> int:
    """A message's type, which must agree with what the message has."""
    kind: int = system.message_type or MessageType.NORMAL
    if not MessageType.NORMAL <= kind <= MessageType.TRANSACTION:
        raise Refusal(Code.UNSUPPORTED, "qmesh takes normal, FIFO, delayed and transactional messages, and no others")
    has = bool(system.message_group), system.HasField("delivery_timestamp")
    if has != (kind == MessageType.FIFO, kind == MessageType.DELAY):
        reason = "FIFO messages, and no others, have a message group. Delayed ones, and no others, have a delivery time"
        raise Refusal(Code.MESSAGE_PROPERTY_CONFLICT_WITH_TYPE, reason)
    return kind


async def _end_transaction(client: Client, request: Proto) -> bytes:
    group = producer_group(topic_name(request.topic))
    if not (found := _TRANSACTION_ID.fullmatch(request.transaction_id)):
        raise Refusal(Code.INVALID_TRANSACTION_ID, f"{quoted(request.transaction_id)} is no transaction of this broker")
    await result_of(
        client.topics.end_transaction, int(found[1]), group, int(found[2]), _VERDICTS.get(request.resolution)
    )
    await client.session.synced()
    return OK_RESPONSE


async def _recall(client: Client, request: Proto) -> bytes:
    if not (found := _RECALL_HANDLE.fullmatch(request.recall_handle)):
        raise Refusal(Code.BAD_REQUEST, f"{quoted(request.recall_handle)} is no recall handle of this broker")
    await client.topics.recall(topic_name(request.topic), int(found[1]), found[2])
    await client.session.synced()
    response: bytes = CLASSES["RecallMessageResponse"](status=OK, message_id=found[2]).SerializeToString()
    return response
