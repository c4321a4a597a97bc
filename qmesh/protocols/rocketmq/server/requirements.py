"""The permission that each request needs, on the broker and on the name server. A code with no entry is not served.

Every request requires a login. A rule raises if its user lacks a right, before the request has changed anything.
"""

from collections.abc import Callable
from typing import Final

from qmesh.broker import Right, User
from qmesh.broker.groups.rights import TopicRights
from qmesh.protocols.rocketmq.wire.codes import Request
from qmesh.protocols.rocketmq.wire.frames import Command

Rule = Callable[[User, Command], None]


def _administrator(user: User, request: Command) -> None:
    user.check_administrator(f"the request {Request(request.code).name}")


def _any_on_topic(user: User, request: Command) -> None:
    TopicRights(user).check_sees_topic(request.text("topic"))


def _configure_topic(user: User, request: Command) -> None:
    TopicRights(user).check_topic(Right.CONFIGURE, request.text("topic"))


ADMINISTRATOR: Final = (_administrator,)
_LOGIN: Final = ()
_LISTING: Final = ()  # The handler leaves out what the user has no right on.

# These reach topics and groups through the connection's `TopicSession`, which checks each operation's rights.
_CHECKED_BY_THE_SESSION: Final = (
    *(Request.SEND_MESSAGE, Request.SEND_MESSAGE_V2, Request.SEND_BATCH_MESSAGE, Request.END_TRANSACTION),
    *(Request.SEND_REPLY_MESSAGE, Request.SEND_REPLY_MESSAGE_V2),
    *(Request.HEART_BEAT, Request.UNREGISTER_CLIENT, Request.CHECK_CLIENT_CONFIG, Request.GET_CONSUMER_LIST_BY_GROUP),
    *(Request.PULL_MESSAGE, Request.LITE_PULL_MESSAGE, Request.CONSUMER_SEND_MSG_BACK),
    *(Request.QUERY_CONSUMER_OFFSET, Request.UPDATE_CONSUMER_OFFSET, Request.INVOKE_BROKER_TO_RESET_OFFSET),
    *(Request.POP_MESSAGE, Request.ACK_MESSAGE, Request.BATCH_ACK_MESSAGE, Request.CHANGE_MESSAGE_INVISIBLETIME),
    *(Request.NOTIFICATION, Request.QUERY_ASSIGNMENT, Request.SET_MESSAGE_REQUEST_MODE),
    *(Request.LOCK_BATCH_MQ, Request.UNLOCK_BATCH_MQ),
    *(Request.GET_MIN_OFFSET, Request.GET_MAX_OFFSET, Request.SEARCH_OFFSET_BY_TIMESTAMP),
    *(Request.GET_EARLIEST_MSG_STORETIME, Request.GET_TOPIC_STATS_INFO, Request.GET_CONSUME_STATS),
    *(Request.QUERY_MESSAGE, Request.VIEW_MESSAGE_BY_ID),
    *(Request.QUERY_TOPIC_CONSUME_BY_WHO, Request.QUERY_TOPICS_BY_CONSUMER, Request.GET_CONSUMER_CONNECTION_LIST),
    *(Request.GET_TOPIC_CONFIG, Request.UPDATE_AND_CREATE_TOPIC, Request.DELETE_TOPIC_IN_BROKER),
    *(Request.UPDATE_AND_CREATE_TOPIC_LIST, Request.GET_SUBSCRIPTIONGROUP_CONFIG, Request.CLONE_GROUP_OFFSET),
    *(Request.QUERY_CONSUME_TIME_SPAN, Request.QUERY_SUBSCRIPTION_BY_CONSUMER, Request.VIEW_BROKER_STATS_DATA),
    *(Request.UPDATE_AND_CREATE_SUBSCRIPTIONGROUP, Request.DELETE_SUBSCRIPTIONGROUP),
)

REQUIREMENTS: Final[dict[int, tuple[Rule, ...]]] = {
    **dict.fromkeys(_CHECKED_BY_THE_SESSION, _LOGIN),
    Request.GET_ALL_TOPIC_CONFIG: _LISTING,
    Request.GET_SYSTEM_TOPIC_LIST_FROM_BROKER: _LISTING,
    Request.GET_ALL_SUBSCRIPTIONGROUP_CONFIG: _LISTING,
    # The broker itself, and other people's clients
    Request.GET_BROKER_RUNTIME_INFO: ADMINISTRATOR,
    Request.GET_BROKER_CONFIG: ADMINISTRATOR,
    Request.GET_BROKER_CONSUME_STATS: ADMINISTRATOR,
    Request.CLEAN_UNUSED_TOPIC: ADMINISTRATOR,
    Request.GET_ALL_PRODUCER_INFO: ADMINISTRATOR,
    Request.INVOKE_BROKER_TO_GET_CONSUMER_STATUS: ADMINISTRATOR,
    Request.UPDATE_BROKER_CONFIG: ADMINISTRATOR,  # Who is then told that settings don't change this way.
    Request.GET_PRODUCER_CONNECTION_LIST: ADMINISTRATOR,
    Request.GET_CONSUMER_RUNNING_INFO: ADMINISTRATOR,
    Request.CONSUME_MESSAGE_DIRECTLY: ADMINISTRATOR,
    # The name server, for clients
    Request.GET_ROUTEINFO_BY_TOPIC: (_any_on_topic,),
    Request.GET_BROKER_CLUSTER_INFO: _LOGIN,
    Request.GET_SYSTEM_TOPIC_LIST_FROM_NS: _LOGIN,  # The names of clusters and brokers.
    Request.GET_ALL_TOPIC_LIST_FROM_NAMESERVER: _LISTING,
    Request.GET_TOPICS_BY_CLUSTER: _LISTING,
    Request.DELETE_TOPIC_IN_NAMESRV: (_configure_topic,),
    # The name server, for brokers and operators
    Request.REGISTER_BROKER: ADMINISTRATOR,
    Request.UNREGISTER_BROKER: ADMINISTRATOR,
    Request.REGISTER_TOPIC_IN_NAMESRV: ADMINISTRATOR,
    Request.BROKER_HEARTBEAT: ADMINISTRATOR,
    Request.QUERY_DATA_VERSION: ADMINISTRATOR,
    Request.GET_BROKER_MEMBER_GROUP: ADMINISTRATOR,
    Request.WIPE_WRITE_PERM_OF_BROKER: ADMINISTRATOR,
    Request.ADD_WRITE_PERM_OF_BROKER: ADMINISTRATOR,
    Request.PUT_KV_CONFIG: ADMINISTRATOR,
    Request.GET_KV_CONFIG: ADMINISTRATOR,
    Request.DELETE_KV_CONFIG: ADMINISTRATOR,
    Request.GET_KVLIST_BY_NAMESPACE: ADMINISTRATOR,
}
