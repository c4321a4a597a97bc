"""gRPC's messages to and from the format in which RocketMQ's are stored, so that remoting clients share them."""

import hashlib
import zlib
from typing import Final

from qmesh import topic_names
from qmesh.broker import Message
from qmesh.logs import quoted
from qmesh.protocols.grpc.wire.codes import Code, DigestType, Encoding, MessageType, Refusal
from qmesh.protocols.grpc.wire.schema import Proto, to_ms
from qmesh.protocols.rocketmq.server.payload import NEW_PROPERTIES_BYTES_MAX, pack_message, to_record
from qmesh.protocols.rocketmq.wire.codes import SysFlag
from qmesh.protocols.rocketmq.wire.compression import decompress, encoding_of
from qmesh.protocols.rocketmq.wire.errors import IllegalMessage
from qmesh.protocols.rocketmq.wire.ids import encode_offset_id
from qmesh.protocols.rocketmq.wire.properties import Property, encode_properties
from qmesh.protocols.rocketmq.wire.records import BODY_BYTES_MAX, NO_HOST

PROPERTIES_MAX: Final = 128
"""Of a message's own properties, and also of its keys."""

_ID_LENGTH_MAX: Final = 128
_BORN_HOST: Final = "__BORNHOST"
_TRACE_CONTEXT: Final = "TRACE_CONTEXT"
_SYSTEM_PROPERTIES: Final = frozenset({
    Property.TAGS, Property.KEYS, Property.UNIQUE_KEY, Property.SHARDING_KEY, Property.WAIT, Property.CLUSTER,
    Property.DELAY_LEVEL, Property.TIMER_DELAY_SEC, Property.TIMER_DELAY_MS, Property.TIMER_DELIVER_MS,
    Property.REAL_TOPIC, Property.REAL_QUEUE_ID, Property.RETRY_TOPIC, Property.ORIGIN_MESSAGE_ID,
    Property.RECONSUME_TIME, Property.MAX_RECONSUME_TIMES, Property.TRANSACTION_PREPARED, Property.PRODUCER_GROUP,
    Property.CHECK_IMMUNITY_SECONDS, Property.TRANSACTION_CHECK_TIMES, Property.POP_CHECKPOINT, _BORN_HOST,
    _TRACE_CONTEXT,
})  # fmt: skip
"""A producer may not set these, and a consumer isn't shown them."""


def read_message(sent: Proto, topic: str, cluster: str, born_host: bytes, body_bytes_max: int) -> Message:
    """A producer's message, ready to be stored. Raises `Refusal`."""
    system = sent.system_properties
    body = _plain_body(sent.body, system.body_encoding, body_bytes_max)
    properties = _user_properties(sent.user_properties)
    if not 0 < len(message_id := system.message_id) <= _ID_LENGTH_MAX:
        raise Refusal(Code.ILLEGAL_MESSAGE_ID, f"a message needs an id of 1 to {_ID_LENGTH_MAX} characters")
    properties[Property.UNIQUE_KEY], properties[Property.CLUSTER] = message_id, cluster
    if tag := system.tag:
        if "|" in tag or tag.isspace():
            raise Refusal(Code.ILLEGAL_MESSAGE_TAG, f"the tag {quoted(tag)} is blank or holds a |")
        properties[Property.TAGS] = tag
    if keys := system.keys:
        if len(keys) > PROPERTIES_MAX or not all(key and " " not in key for key in keys):
            reason = f"a message may have {PROPERTIES_MAX} keys, and none can be empty or hold a space"
            raise Refusal(Code.ILLEGAL_MESSAGE_KEY, reason)
        properties[Property.KEYS] = " ".join(keys)
    if message_group := system.message_group:
        properties[Property.SHARDING_KEY] = message_group
    if host_name := system.born_host:
        properties[_BORN_HOST] = host_name
    if trace_context := system.trace_context:
        properties[_TRACE_CONTEXT] = trace_context
    if system.HasField("delivery_timestamp"):
        properties[Property.TIMER_DELIVER_MS] = str(to_ms(system.delivery_timestamp))
    sys_flag = SysFlag.TRANSACTION_COMMIT if system.message_type == MessageType.TRANSACTION else 0
    try:
        encoded, born_ms = encode_properties(properties), to_ms(system.born_timestamp)
        if len(encoded.encode()) > NEW_PROPERTIES_BYTES_MAX:
            reason = f"a message's properties may take {NEW_PROPERTIES_BYTES_MAX} bytes: move some into the body"
            raise Refusal(Code.MESSAGE_PROPERTIES_TOO_LARGE, reason)
        return pack_message(topic, body, encoded, 0, sys_flag, born_ms, born_host, 0, NEW_PROPERTIES_BYTES_MAX)
    except IllegalMessage as error:
        raise Refusal(Code.BAD_REQUEST, str(error)) from None


def write_message(
    into: Proto, message: Message, topic: str, queue_id: int, offset: int, *, is_half: bool = False
) -> None:
    """Fill in a `Message` from one that is in RocketMQ's format."""
    record, system = to_record(message), into.system_properties
    properties, body = record.properties, record.body
    if record.sys_flag & SysFlag.COMPRESSED:
        try:  # No compression is known to all the SDKs.
            body = decompress(body, record.sys_flag, BODY_BYTES_MAX)
        except IllegalMessage:
            properties["content_encoding"] = encoding_of(record.sys_flag)
    into.topic.name, into.body = topic, body
    digest = system.body_digest  # The SDKs don't agree on how to write a CRC32.
    digest.type, digest.checksum = DigestType.MD5, hashlib.md5(body, usedforsecurity=False).hexdigest().upper()
    system.body_encoding, system.queue_id, system.queue_offset = Encoding.IDENTITY, queue_id, offset
    system.message_id = properties.get(Property.UNIQUE_KEY) or encode_offset_id(NO_HOST, message.position)
    system.born_host = properties.get(_BORN_HOST) or record.born_host[0]
    _set_time(system.born_timestamp, record.born_time or message.time_ms)
    _set_time(system.store_timestamp, message.time_ms)
    system.tag = properties.get(Property.TAGS, "")
    system.trace_context = properties.get(_TRACE_CONTEXT, "")
    if keys := properties.get(Property.KEYS):
        system.keys.extend(keys.split())
    kind = MessageType.NORMAL
    if message_group := properties.get(Property.SHARDING_KEY):
        kind, system.message_group = MessageType.FIFO, message_group
    if (due_ms := properties.get(Property.TIMER_DELIVER_MS, "")).isdecimal() and len(due_ms) < 19:
        kind = MessageType.DELAY
        _set_time(system.delivery_timestamp, int(due_ms))
    if is_half or record.sys_flag & SysFlag.TRANSACTION_COMMIT:
        kind = MessageType.TRANSACTION
    system.message_type = kind
    if topic.startswith(topic_names.DEAD_LETTER_PREFIX):
        system.dead_letter_queue.topic = properties.get(Property.RETRY_TOPIC, "")
        system.dead_letter_queue.message_id = system.message_id
    for name, value in properties.items():
        if name not in _SYSTEM_PROPERTIES:
            into.user_properties.add(key=name, value=value)


def _set_time(time: Proto, time_ms: int) -> None:
    """Java's SDK fails a whole poll on a time that protobuf calls invalid, and a producer's clock can say anything."""
    time.seconds, milliseconds = divmod(min(max(time_ms, 0), 253_402_300_799_999), 1000)
    time.nanos = milliseconds * 1_000_000


def _user_properties(entries: Proto) -> dict[str, str]:
    if len(entries) > PROPERTIES_MAX:
        reason = f"a message may have {PROPERTIES_MAX} properties, and this one has {len(entries)}"
        raise Refusal(Code.MESSAGE_PROPERTIES_TOO_LARGE, reason)
    properties = {entry.key: entry.value for entry in entries}
    if reserved := _SYSTEM_PROPERTIES.intersection(properties):
        reason = f"the property {min(reserved)} is the broker's own: give yours another name"
        raise Refusal(Code.ILLEGAL_MESSAGE_PROPERTY_KEY, reason)
    if not all(properties) or not all(properties.values()):
        raise Refusal(Code.ILLEGAL_MESSAGE_PROPERTY_KEY, "RocketMQ can't carry a property with an empty name or value")
    return properties


def _plain_body(body: bytes, encoding: int, bytes_max: int) -> bytes:
    if encoding == Encoding.GZIP:
        inflater = zlib.decompressobj(32 + zlib.MAX_WBITS)  # Some SDKs send zlib under that name.
        try:
            body = inflater.decompress(body, bytes_max + 1)
        except zlib.error as error:
            raise Refusal(Code.MESSAGE_CORRUPTED, f"the compressed body is damaged: {error}") from None
        if len(body) <= bytes_max and (inflater.unused_data or not inflater.eof):
            raise Refusal(Code.MESSAGE_CORRUPTED, "the compressed body is cut short, or goes on after its end")
    if not body:
        raise Refusal(Code.MESSAGE_BODY_EMPTY, "a message's body can't be empty")
    if len(body) > bytes_max:
        raise Refusal(Code.MESSAGE_BODY_TOO_LARGE, f"a message's body may have {bytes_max} bytes: split it")
    return body
