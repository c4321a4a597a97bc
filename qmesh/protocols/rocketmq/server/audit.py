"""The requests that count as administrative actions, on the broker and on the name server."""

from contextlib import suppress
from typing import Final

from qmesh.broker.groups.settings import GroupSettings
from qmesh.protocols.rocketmq.server.json_bodies import body_of
from qmesh.protocols.rocketmq.wire.codes import Request
from qmesh.protocols.rocketmq.wire.errors import Refusal
from qmesh.protocols.rocketmq.wire.frames import Command

ACTIONS: Final = frozenset(
    (
        *(Request.UPDATE_AND_CREATE_TOPIC, Request.DELETE_TOPIC_IN_BROKER, Request.DELETE_TOPIC_IN_NAMESRV),
        *(Request.UPDATE_AND_CREATE_SUBSCRIPTIONGROUP, Request.DELETE_SUBSCRIPTIONGROUP),
        *(Request.INVOKE_BROKER_TO_RESET_OFFSET, Request.CONSUME_MESSAGE_DIRECTLY, Request.UPDATE_BROKER_CONFIG),
        *(Request.REGISTER_TOPIC_IN_NAMESRV, Request.WIPE_WRITE_PERM_OF_BROKER, Request.ADD_WRITE_PERM_OF_BROKER),
        *(Request.PUT_KV_CONFIG, Request.DELETE_KV_CONFIG),
    )
)
_NAMING_FIELDS: Final = ("topic", "group", "groupName", "consumerGroup", "brokerName", "namespace", "key", "timestamp")


def describe(request: Command) -> str:
    """Its code and what it acts on, without its signature or any value that may be a secret."""
    named = {name: request.fields[name] for name in _NAMING_FIELDS if name in request.fields}
    if request.code == Request.UPDATE_AND_CREATE_SUBSCRIPTIONGROUP:
        with suppress(Refusal):
            named["groupName"] = body_of(request, GroupSettings).group_name
    return " ".join([Request(request.code).name, *(f"{name}={value}" for name, value in named.items())])
