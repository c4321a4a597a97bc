"""Requests that make, change and delete topics and groups."""

from typing import Final

from qmesh.broker.deferreds import next_turn
from qmesh.broker.groups.settings import GroupSettings
from qmesh.protocols.rocketmq.server.connection import Connection
from qmesh.protocols.rocketmq.server.json_bodies import body_of
from qmesh.protocols.rocketmq.server.requests import Handlers
from qmesh.protocols.rocketmq.server.topic_configs import attributes_of, config_of, configs_of, settings_of
from qmesh.protocols.rocketmq.wire.bodies import DataVersion, TopicConfig, TopicConfigList, TopicList
from qmesh.protocols.rocketmq.wire.codes import Request, Response
from qmesh.protocols.rocketmq.wire.errors import Malformed, Refusal, quoted
from qmesh.protocols.rocketmq.wire.fastjson import encode_body
from qmesh.protocols.rocketmq.wire.frames import Command

_ATTRIBUTES_LENGTH_MAX: Final = 1024


async def _update_topic(connection: Connection, request: Command) -> Command:
    name = request.text("topic")
    before = connection.topics.settings_of(name)
    config = TopicConfig(
        name,
        request.integer("readQueueNums"),
        request.integer("writeQueueNums"),
        request.integer("perm"),
        order=request.boolean("order"),
        attributes=_changed(attributes_of(before) if before else {}, request.fields.get("attributes", "").split(",")),
    )
    connection.topics.declare(name, settings_of(config))
    return await _when_stored(connection, request)


async def _update_topics(connection: Connection, request: Command) -> Command:
    """All rights and values are checked before any topic is changed."""
    broker, wanted = connection.session.broker, {}
    for config in body_of(request, TopicConfigList).topic_config_list:
        before = connection.topics.settings_of(config.topic_name)
        changes = [name if name.startswith("-") else f"{name}={value}" for name, value in config.attributes.items()]
        config.attributes = _changed(attributes_of(before) if before else {}, changes)
        wanted[config.topic_name] = settings_of(config)
        await next_turn(broker)
    for name, settings in wanted.items():
        connection.topics.declare(name, settings)
        await next_turn(broker)
    return await _when_stored(connection, request)


def _clean_unused_topics(connection: Connection, request: Command) -> Command:
    """Deleting a topic leaves nothing behind, so there is never anything to clean."""
    return request.reply()


async def _delete_topic(connection: Connection, request: Command) -> Command:
    connection.topics.delete(request.text("topic"))
    return await _when_stored(connection, request)


def _topic(connection: Connection, request: Command) -> Command:
    topic = connection.topics.visible(request.text("topic"))
    return request.reply(body=encode_body(config_of(connection.session.broker.topics, topic.name)))


def _topics(connection: Connection, request: Command) -> Command:
    return request.reply(body=encode_body(configs_of(connection.session.broker.topics, connection.topics.names())))


def _built_in_topics(connection: Connection, request: Command) -> Command:
    return request.reply(body=encode_body(TopicList(connection.topics.names(only_built_in=True))))


async def _update_group(connection: Connection, request: Command) -> Command:
    connection.topics.declare_group(body_of(request, GroupSettings))
    return await _when_stored(connection, request)


async def _delete_group(connection: Connection, request: Command) -> Command:
    with_offsets = request.boolean("cleanOffset") or request.boolean("removeOffset")  # The second is RocketMQ 4's.
    connection.topics.delete_group(request.text("groupName"), with_offsets=with_offsets)
    return await _when_stored(connection, request)


def _group(connection: Connection, request: Command) -> Command:
    return request.reply(body=encode_body(connection.topics.group_settings(request.text("group"))))


def _groups(connection: Connection, request: Command) -> Command:
    body = {"subscriptionGroupTable": connection.topics.groups(), "dataVersion": DataVersion()}
    return request.reply(body=encode_body(body))


def _update_broker(connection: Connection, request: Command) -> Command:
    raise Refusal(Response.NO_PERMISSION, "settings don't change over this port: restart qmesh with new options")


async def _when_stored(connection: Connection, request: Command) -> Command:
    await connection.session.synced()
    return request.reply()


def _changed(attributes: dict[str, str], changes: list[str]) -> dict[str, str]:
    """Apply each `+name=value` or `-name`."""
    for change in filter(None, changes):
        name, has_value, value = change[1:].partition("=")
        if change[0] == "+" and has_value:
            attributes[name] = value
        elif change[0] == "-" and not has_value:
            attributes.pop(name, None)
        else:
            raise Malformed(f"a change to a topic's attributes is +name=value or -name, not {quoted(change)}")
    if sum(len(name) + len(value) for name, value in attributes.items()) > _ATTRIBUTES_LENGTH_MAX:
        raise Malformed(f"a topic's attributes may have {_ATTRIBUTES_LENGTH_MAX} characters in all")
    return attributes


HANDLERS: Handlers = {
    Request.UPDATE_AND_CREATE_TOPIC: _update_topic,
    Request.UPDATE_AND_CREATE_TOPIC_LIST: _update_topics,
    Request.CLEAN_UNUSED_TOPIC: _clean_unused_topics,
    Request.DELETE_TOPIC_IN_BROKER: _delete_topic,
    Request.GET_TOPIC_CONFIG: _topic,
    Request.GET_ALL_TOPIC_CONFIG: _topics,
    Request.GET_SYSTEM_TOPIC_LIST_FROM_BROKER: _built_in_topics,
    Request.UPDATE_AND_CREATE_SUBSCRIPTIONGROUP: _update_group,
    Request.DELETE_SUBSCRIPTIONGROUP: _delete_group,
    Request.GET_SUBSCRIPTIONGROUP_CONFIG: _group,
    Request.GET_ALL_SUBSCRIPTIONGROUP_CONFIG: _groups,
    Request.UPDATE_BROKER_CONFIG: _update_broker,
}
