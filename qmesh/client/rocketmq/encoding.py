"""Checks messages and puts them in their wire form, on the sender's thread, so that a bad one fails right there."""

import bisect
import functools
import math
import time
from collections.abc import Callable, Mapping
from datetime import datetime, timedelta

from qmesh import telemetry, topic_names
from qmesh.client.errors import ClientError, ConfigurationError, InvalidMessageError
from qmesh.client.rocketmq.message import SYSTEM_PROPERTIES, Message, epoch_ms
from qmesh.protocols.rocketmq.wire.codes import DELAY_LEVELS
from qmesh.protocols.rocketmq.wire.errors import IllegalMessage, quoted
from qmesh.protocols.rocketmq.wire.properties import (
    PROPERTIES_BYTES_MAX,
    Property,
    decode_properties,
    encode_properties,
)
from qmesh.protocols.rocketmq.wire.records import BODY_BYTES_MAX, BatchEntry, sized_properties


def encode_message(message: Message, message_id: str, system: Mapping[str, str] | None = None) -> BatchEntry:
    """Raise `InvalidMessageError` for whatever RocketMQ would refuse, or change on the way."""
    if not isinstance(message, Message):
        raise InvalidMessageError(f"only a Message can be sent, not {type(message).__name__}")
    check_topic(message.topic, InvalidMessageError)
    properties = {Property.UNIQUE_KEY: message_id}
    if message.tag is not None:
        properties[Property.TAGS] = _text("the tag", message.tag)
    if message.keys:
        properties[Property.KEYS] = _join_keys(message)
    for name, value in message.properties.items():
        if (name := _text("a property's name", name)) in SYSTEM_PROPERTIES:
            raise InvalidMessageError(f"the property name {name} is reserved: use another, or the Message's own field")
        properties[name] = value if value and type(value) is str else _text(f"the property {quoted(name)}", value)
    if telemetry.has_context():
        properties.update(telemetry.context_headers(properties))
    if is_delayed(message):
        properties.update([_delay_property(message)])
    if system:
        properties.update(system)
    if type(message.flag) is not int or not -(2**31) <= message.flag < 2**31:
        raise InvalidMessageError(f"a flag is a 32-bit integer, not {message.flag!r}")
    try:
        text = encode_properties(properties)
        if len(text) > PROPERTIES_BYTES_MAX or not text.isascii():
            sized_properties(text)
        return BatchEntry(_encode_body(message.body), text, message.flag)
    except (IllegalMessage, UnicodeError) as error:
        raise InvalidMessageError(str(error)) from None


def is_delayed(message: Message) -> bool:
    return message.delay is not None or message.deliver_at is not None or message.delay_level is not None


def delay_level(seconds: float) -> int:
    """The first of the default delay levels that is no shorter, or else the last."""
    return 1 + bisect.bisect_left(DELAY_LEVELS[:-1], seconds)


def with_delay_level(entry: BatchEntry) -> BatchEntry:
    """Replace a message's timer with a delay level, which is the only kind of delay that RocketMQ 4 has."""
    properties = decode_properties(entry.properties)
    if Property.TIMER_DELAY_MS in properties:
        seconds = int(properties.pop(Property.TIMER_DELAY_MS)) / 1000
    else:
        seconds = int(properties.pop(Property.TIMER_DELIVER_MS)) / 1000 - time.time()
    if seconds > DELAY_LEVELS[-1]:
        raise InvalidMessageError("RocketMQ 4 can't delay a message for over 2 hours: shorten that, or use version 5")
    if seconds > 0:
        properties[Property.DELAY_LEVEL] = str(delay_level(seconds))
    return entry._replace(properties=encode_properties(properties))


@functools.lru_cache(maxsize=1024)
def check_topic(topic: str, error: type[ClientError] = ConfigurationError) -> str:
    return _check_name(topic_names.check_topic, topic, error)


def check_group(group: str) -> str:
    return _check_name(topic_names.check_group, group, ConfigurationError)


def _check_name(check: Callable[[str, type[Exception]], None], name: str, error: type[ClientError]) -> str:
    if not isinstance(name, str):
        raise error(f"the name of a topic or group is a str, not {type(name).__name__}")
    check(name, error)
    return name


def _encode_body(body: object) -> bytes:
    if isinstance(body, str):
        body = body.encode()
    elif isinstance(body, bytearray | memoryview):
        body = bytes(body)
    if not isinstance(body, bytes):
        raise InvalidMessageError(f"a body is bytes or str, not {type(body).__name__}: serialise it first")
    if not 0 < len(body) <= BODY_BYTES_MAX:
        raise InvalidMessageError(f"a body takes from 1 to {BODY_BYTES_MAX} bytes, and this one has {len(body)}")
    return body


def _text(what: str, value: object) -> str:
    if not isinstance(value, str) or not value:
        raise InvalidMessageError(f"{what} must be a str that is not empty, not {quoted(value)}")
    return str.__str__(value)  # A member of a str enum stands for its value.


def _join_keys(message: Message) -> str:
    keys = [message.keys] if isinstance(message.keys, str) else [_text("a key", key) for key in message.keys]
    for key in keys:
        if " " in key:
            raise InvalidMessageError(f"the key {quoted(key)} holds a space, which RocketMQ uses to separate keys")
    return " ".join(keys)


def _delay_property(message: Message) -> tuple[str, str]:
    match message.delay, message.deliver_at, message.delay_level:
        case timedelta() as delay, None, None if delay >= timedelta():
            return Property.TIMER_DELAY_MS, str(math.ceil(delay / timedelta(milliseconds=1)))
        case int() | float() as seconds, None, None if 0 <= seconds < math.inf:
            return Property.TIMER_DELAY_MS, str(math.ceil(seconds * 1000))
        case None, datetime() as moment, None:
            return Property.TIMER_DELIVER_MS, str(epoch_ms(moment))
        case None, int() | float() as seconds, None if math.isfinite(seconds):
            return Property.TIMER_DELIVER_MS, str(epoch_ms(seconds))
        case None, None, int(level) if 1 <= level <= len(DELAY_LEVELS):
            return Property.DELAY_LEVEL, str(level)
    raise InvalidMessageError(
        "set only one of delay (seconds or a timedelta, not negative), deliver_at (a datetime or Unix time) and "
        f"delay_level (1 to {len(DELAY_LEVELS)})"
    )
