"""The requests that count as administrative actions, on the broker and on the name server."""

from contextlib import suppress
from typing import Final

from qmesh.broker.groups.settings import GroupSettings
from qmesh.protocols.rocketmq.server.json_bodies import body_of
from qmesh.protocols.rocketmq.wire.bodies import RequestMode, TopicConfigList
from qmesh.protocols.rocketmq.wire.codes import Request
from qmesh.protocols.rocketmq.wire.errors import Refusal
from qmesh.protocols.rocketmq.wire.frames import Command

ACTIONS: Final[dict[int, tuple[str, ...]]] = {
    Request.UPDATE_AND_CREATE_TOPIC: ("topic",),
    Request.UPDATE_AND_CREATE_TOPIC_LIST: (),
    Request.DELETE_TOPIC_IN_BROKER: ("topic",),
    Request.DELETE_TOPIC_IN_NAMESRV: ("topic",),
    Request.REGISTER_TOPIC_IN_NAMESRV: ("topic",),
    Request.UPDATE_AND_CREATE_SUBSCRIPTIONGROUP: (),
    Request.DELETE_SUBSCRIPTIONGROUP: ("groupName",),
    Request.SET_MESSAGE_REQUEST_MODE: (),
    Request.INVOKE_BROKER_TO_RESET_OFFSET: ("topic", "group", "timestamp", "queueId", "offset"),
    Request.CLONE_GROUP_OFFSET: ("srcGroup", "destGroup", "topic"),
    Request.CONSUME_MESSAGE_DIRECTLY: ("consumerGroup", "msgId"),
    Request.UPDATE_BROKER_CONFIG: (),
    Request.WIPE_WRITE_PERM_OF_BROKER: ("brokerName",),
    Request.ADD_WRITE_PERM_OF_BROKER: ("brokerName",),
    Request.PUT_KV_CONFIG: ("namespace", "key"),
    Request.DELETE_KV_CONFIG: ("namespace", "key"),
}
"""Each with the fields that say what it acts on. Any other could be a secret, or push those out of the line."""


def describe(request: Command) -> str:
    named = {name: request.fields[name] for name in ACTIONS[request.code] if name in request.fields}
    with suppress(Refusal):
        if request.code == Request.UPDATE_AND_CREATE_SUBSCRIPTIONGROUP:
            named = {"groupName": body_of(request, GroupSettings).group_name}
        elif request.code == Request.UPDATE_AND_CREATE_TOPIC_LIST:
            configs = body_of(request, TopicConfigList).topic_config_list
            named = {"count": str(len(configs)), "topics": ",".join(each.topic_name for each in configs)}
        elif request.code == Request.SET_MESSAGE_REQUEST_MODE:
            wanted = body_of(request, RequestMode)
            named = {"topic": wanted.topic, "consumerGroup": wanted.consumer_group, "mode": wanted.mode}
    return " ".join([Request(request.code).name, *(f"{name}={value}" for name, value in named.items())])
