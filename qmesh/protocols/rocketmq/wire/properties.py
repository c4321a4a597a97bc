"""A message's properties, which travel as `name 0x01 value 0x02 ...` with no escaping."""

from collections.abc import Mapping
from typing import Final

from qmesh.protocols.rocketmq.wire.errors import IllegalMessage, quoted

PROPERTIES_BYTES_MAX: Final = 32767

UNTIMED: Final = "qmesh.untimed"
"""A property to send beside a delay. qmesh takes it off, since it keeps delays in full. Apache leaves it."""


class Property:
    """The names that RocketMQ gives a meaning."""

    TAGS: Final = "TAGS"
    KEYS: Final = "KEYS"
    UNIQUE_KEY: Final = "UNIQ_KEY"
    SHARDING_KEY: Final = "__SHARDINGKEY"
    WAIT: Final = "WAIT"
    CLUSTER: Final = "CLUSTER"
    DELAY_LEVEL: Final = "DELAY"
    TIMER_DELAY_SEC: Final = "TIMER_DELAY_SEC"
    TIMER_DELAY_MS: Final = "TIMER_DELAY_MS"
    TIMER_DELIVER_MS: Final = "TIMER_DELIVER_MS"
    REAL_TOPIC: Final = "REAL_TOPIC"
    REAL_QUEUE_ID: Final = "REAL_QID"
    RETRY_TOPIC: Final = "RETRY_TOPIC"
    ORIGIN_MESSAGE_ID: Final = "ORIGIN_MESSAGE_ID"
    RECONSUME_TIME: Final = "RECONSUME_TIME"
    MAX_RECONSUME_TIMES: Final = "MAX_RECONSUME_TIMES"
    POP_CHECKPOINT: Final = "POP_CK"
    TRANSACTION_PREPARED: Final = "TRAN_MSG"
    PRODUCER_GROUP: Final = "PGROUP"
    CHECK_IMMUNITY_SECONDS: Final = "CHECK_IMMUNITY_TIME_IN_SECONDS"
    TRANSACTION_CHECK_TIMES: Final = "TRANSACTION_CHECK_TIMES"
    CORRELATION_ID: Final = "CORRELATION_ID"
    REPLY_TO_CLIENT: Final = "REPLY_TO_CLIENT"
    MESSAGE_TYPE: Final = "MSG_TYPE"
    TTL: Final = "TTL"
    PUSH_REPLY_TIME: Final = "PUSH_REPLY_TIME"


def encode_properties(properties: Mapping[str, str]) -> str:
    """Raise `IllegalMessage` for a name or value that holds a separator."""
    text = "".join([f"{name}\x01{value}\x02" for name, value in properties.items()])
    if text.count("\x01") != len(properties) or text.count("\x02") != len(properties):
        name = next(name for name, value in properties.items() if {"\x01", "\x02"} & set(name + value))
        raise IllegalMessage(f"the property {quoted(name)} holds U+0001 or U+0002, which RocketMQ can't carry")
    return text


def decode_properties(text: str) -> dict[str, str]:
    """Like Java's decoder, drop a pair with no name or no value."""
    properties = {}
    for pair in text.split("\x02"):
        name, _, value = pair.partition("\x01")
        if name and value:
            properties[name] = value
    return properties


def find_property(text: str, name: str) -> str | None:
    """One value of encoded properties, without the cost of decoding them all."""
    _, found, rest = f"\x02{text}".rpartition(f"\x02{name}\x01")
    return rest.partition("\x02")[0] if found else None
