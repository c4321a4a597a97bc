"""What each request requires, on the broker and on the name server. A code with no entry here can't be served.

Every request requires a login. A rule raises if its user lacks a right, before the request has changed anything.
"""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Final

from qmesh.broker import Right, group_resource, topic_resource
from qmesh.protocols.rocketmq.server.json_bodies import body_of
from qmesh.protocols.rocketmq.server.rights import check, sees_group, sees_topic
from qmesh.protocols.rocketmq.wire import names
from qmesh.protocols.rocketmq.wire.bodies import CheckClient, GroupConfig, Heartbeat, QueueLocks
from qmesh.protocols.rocketmq.wire.codes import PullFlag, Request
from qmesh.protocols.rocketmq.wire.frames import Command

if TYPE_CHECKING:
    from qmesh.protocols.rocketmq.server.connection import Connection
    from qmesh.protocols.rocketmq.server.sessions import Session

Rule = Callable[[Any, Command], None]
"""Takes the `Session` and a request."""

CONFIGURE, WRITE, READ = Right.CONFIGURE, Right.WRITE, Right.READ


def _administrator(session: "Session", request: Command) -> None:
    session.user.check_administrator(f"the request {Request(request.code).name}")


def _topic(right: Right) -> Rule:
    return lambda session, request: check(session.user, right, topic_resource(request.text("topic")))


def _group(right: Right, field: str = "consumerGroup") -> Rule:
    return lambda session, request: check(session.user, right, group_resource(request.text(field)))


def _any_on_topic(session: "Session", request: Command) -> None:
    if not sees_topic(session.user, topic := request.text("topic")):
        check(session.user, READ, topic_resource(topic))


def _any_on_group(session: "Session", request: Command) -> None:
    if not sees_group(session.user, group := request.text("group")):
        check(session.user, READ, group_resource(group))


def _membership(field: str = "consumerGroup") -> Rule:
    return lambda connection, request: _check_member(connection, request.text(field))


def _check_member(connection: "Connection", group: str, topics: Iterable[str] = ()) -> None:
    """A group is made when it is first used."""
    check(connection.user, READ, group_resource(group))
    if group not in connection.catalog.groups:
        check(connection.user, CONFIGURE, group_resource(group))
    for topic in topics:
        check(connection.user, READ, topic_resource(topic))


def _send(connection: "Connection", request: Command) -> None:
    """Whichever of the field's two names the handler goes by. A send makes what is missing."""
    for field in ("b", "topic"):
        if (topic := request.fields.get(field)) is not None:
            check(connection.user, WRITE, resource := topic_resource(topic))
            if connection.catalog.is_new(topic):
                check(connection.user, CONFIGURE, resource)


def _reply(connection: "Connection", request: Command) -> None:
    check(connection.user, WRITE, topic_resource(connection.catalog.reply_topic))


def _verdict(connection: "Connection", request: Command) -> None:
    """On the topic that the message was sent to, whatever the request says."""
    if topic := connection.catalog.topic_of_transaction(request.integer("commitLogOffset")):
        check(connection.user, WRITE, topic_resource(topic))


def _pulling_group(connection: "Connection", request: Command) -> None:
    """Tools share a group for looking at messages, which is open to all as long as they store no offset."""
    group = request.text("consumerGroup")
    if group != names.TOOLS_GROUP or request.integer("sysFlag") & PullFlag.COMMIT_OFFSET:
        _check_member(connection, group)


def _heartbeat(connection: "Connection", request: Command) -> None:
    """A producer group is only a label, and needs no right."""
    for consumer in body_of(request, Heartbeat).consumer_data_set:
        _check_member(connection, consumer.group_name, (each.topic for each in consumer.subscription_data_set))


def _locks(connection: "Connection", request: Command) -> None:
    locks = body_of(request, QueueLocks)
    _check_member(connection, locks.consumer_group, {queue.topic for queue in locks.mq_set})


def _filter(session: "Session", request: Command) -> None:
    check(session.user, READ, topic_resource(body_of(request, CheckClient).subscription_data.topic))


def _group_settings(session: "Session", request: Command) -> None:
    check(session.user, CONFIGURE, group_resource(body_of(request, GroupConfig).group_name))


ADMINISTRATOR: Final = (_administrator,)
_LOGIN: Final = ()
_LISTING: Final = ()  # The handler leaves out what the user has no right on.
_FOUND_MESSAGE: Final = ()  # Only `locate` learns the message's topic, and it requires READ on that.

REQUIREMENTS: Final[dict[int, tuple[Rule, ...]]] = {
    # Producers
    Request.SEND_MESSAGE: (_send,),
    Request.SEND_MESSAGE_V2: (_send,),
    Request.SEND_BATCH_MESSAGE: (_send,),
    Request.SEND_REPLY_MESSAGE: (_reply,),
    Request.SEND_REPLY_MESSAGE_V2: (_reply,),
    Request.END_TRANSACTION: (_verdict,),
    # Consumers
    Request.HEART_BEAT: (_heartbeat,),
    Request.UNREGISTER_CLIENT: _LOGIN,  # It acts on its own connection only.
    Request.CHECK_CLIENT_CONFIG: (_filter,),
    Request.GET_CONSUMER_LIST_BY_GROUP: (_group(READ),),
    Request.PULL_MESSAGE: (_topic(READ), _pulling_group),
    Request.LITE_PULL_MESSAGE: (_topic(READ), _pulling_group),
    Request.QUERY_CONSUMER_OFFSET: (_topic(READ), _group(READ)),
    Request.UPDATE_CONSUMER_OFFSET: (_topic(READ), _membership()),
    Request.INVOKE_BROKER_TO_RESET_OFFSET: (_topic(READ), _group(READ, "group")),  # A member can store any offset.
    Request.CONSUMER_SEND_MSG_BACK: (_membership("group"), *_FOUND_MESSAGE),
    Request.LOCK_BATCH_MQ: (_locks,),
    Request.UNLOCK_BATCH_MQ: (_locks,),
    # Looking
    Request.GET_MIN_OFFSET: (_topic(READ),),
    Request.GET_MAX_OFFSET: (_topic(READ),),
    Request.SEARCH_OFFSET_BY_TIMESTAMP: (_topic(READ),),
    Request.GET_EARLIEST_MSG_STORETIME: (_topic(READ),),
    Request.GET_TOPIC_STATS_INFO: (_topic(READ),),
    Request.QUERY_MESSAGE: (_topic(READ),),
    Request.VIEW_MESSAGE_BY_ID: _FOUND_MESSAGE,
    Request.QUERY_TOPIC_CONSUME_BY_WHO: (_topic(READ), *_LISTING),
    Request.GET_CONSUME_STATS: (_group(READ), *_LISTING),
    Request.QUERY_TOPICS_BY_CONSUMER: (_group(READ, "group"), *_LISTING),
    Request.GET_CONSUMER_CONNECTION_LIST: (_group(READ), *_LISTING),
    Request.GET_TOPIC_CONFIG: (_any_on_topic,),
    Request.GET_SUBSCRIPTIONGROUP_CONFIG: (_any_on_group,),
    Request.GET_ALL_TOPIC_CONFIG: _LISTING,
    Request.GET_SYSTEM_TOPIC_LIST_FROM_BROKER: _LISTING,
    Request.GET_ALL_SUBSCRIPTIONGROUP_CONFIG: _LISTING,
    # Changing topics and groups
    Request.UPDATE_AND_CREATE_TOPIC: (_topic(CONFIGURE),),
    Request.DELETE_TOPIC_IN_BROKER: (_topic(CONFIGURE),),
    Request.UPDATE_AND_CREATE_SUBSCRIPTIONGROUP: (_group_settings,),
    Request.DELETE_SUBSCRIPTIONGROUP: (_group(CONFIGURE, "groupName"),),
    # The broker itself, and other people's clients
    Request.GET_BROKER_RUNTIME_INFO: ADMINISTRATOR,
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
    Request.DELETE_TOPIC_IN_NAMESRV: (_topic(CONFIGURE),),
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
