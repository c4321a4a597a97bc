"""RocketMQ's topics and groups in the terms of the user store."""

from typing import Final

from qmesh.broker import Right, User, group_resource, topic_resource
from qmesh.protocols.rocketmq.wire import names
from qmesh.protocols.rocketmq.wire.errors import Malformed, quoted

VIRTUAL_HOST: Final = "/"

_RESOURCE_LENGTH_MAX: Final = 1024


def check(user: User, right: Right, resource: str) -> None:
    if len(resource) > _RESOURCE_LENGTH_MAX:  # A user remembers its verdicts, by name.
        raise Malformed(f"{quoted(resource)} is longer than any topic's or group's name")
    user.check(right, VIRTUAL_HOST, resource)


def may(user: User, right: Right, resource: str) -> bool:
    return user.unrestricted or (len(resource) <= _RESOURCE_LENGTH_MAX and user.may(right, VIRTUAL_HOST, resource))


def sees_topic(user: User, topic: str) -> bool:
    """Any right shows a topic. Everyone sees the default topic, whose route a producer borrows for a new one."""
    return topic == names.DEFAULT_TOPIC or any(may(user, right, topic_resource(topic)) for right in Right)


def sees_group(user: User, group: str) -> bool:
    return any(may(user, right, group_resource(group)) for right in Right)
