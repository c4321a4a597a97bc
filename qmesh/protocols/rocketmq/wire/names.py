"""Legal names of topics and groups, and the names that RocketMQ derives from them."""

import re
from typing import Final

from qmesh.protocols.rocketmq.wire.errors import Malformed, quoted

TOPIC_LENGTH_MAX: Final = 127
GROUP_LENGTH_MAX: Final = 255

DEFAULT_TOPIC: Final = "TBW102"
DEFAULT_CLUSTER: Final = "DefaultCluster"
TRACE_TOPIC: Final = "RMQ_SYS_TRACE_TOPIC"
TOOLS_GROUP: Final = "TOOLS_CONSUMER"  # Apache brokers have it from the start.
RETRY_PREFIX: Final = "%RETRY%"
DEAD_LETTER_PREFIX: Final = "%DLQ%"

_LEGAL = re.compile(r"[%|a-zA-Z0-9_-]+")


def retry_topic(group: str) -> str:
    return RETRY_PREFIX + group


def dead_letter_topic(group: str) -> str:
    return DEAD_LETTER_PREFIX + group


def owner_of(topic: str) -> str | None:
    """The group whose retry or dead-letter topic this is."""
    return topic.split("%", 2)[2] if topic.startswith((RETRY_PREFIX, DEAD_LETTER_PREFIX)) else None


def reply_topic(cluster: str) -> str:
    return f"{cluster}_REPLY_TOPIC"


def check_topic(name: str) -> None:
    """Raise `Malformed` unless the name is legal. A group's own topics may be as long as its name needs."""
    prefix = next((prefix for prefix in (RETRY_PREFIX, DEAD_LETTER_PREFIX) if name.startswith(prefix)), None)
    _check("topic", name, len(prefix) + GROUP_LENGTH_MAX if prefix else TOPIC_LENGTH_MAX)


def check_group(name: str) -> None:
    """Raise `Malformed` unless the name is legal."""
    _check("group", name, GROUP_LENGTH_MAX)


def _check(kind: str, name: str, length_max: int) -> None:
    if len(name) > length_max or not _LEGAL.fullmatch(name):
        raise Malformed(
            f"the {kind} name {quoted(name)} is illegal: use 1 to {length_max} letters, digits and the signs % | _ -"
        )
