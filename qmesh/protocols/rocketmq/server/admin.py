"""Requests that make, change and delete topics and groups."""

from qmesh.broker import Broker
from qmesh.broker.deferreds import synced
from qmesh.protocols.rocketmq.server.catalog import Catalog, config_of
from qmesh.protocols.rocketmq.server.connection import Connection
from qmesh.protocols.rocketmq.server.json_bodies import body_of
from qmesh.protocols.rocketmq.server.offsets import Offsets
from qmesh.protocols.rocketmq.server.requests import Handlers
from qmesh.protocols.rocketmq.server.rights import sees_group, sees_topic
from qmesh.protocols.rocketmq.wire.bodies import DataVersion, GroupConfig, TopicConfig, TopicConfigs, TopicList
from qmesh.protocols.rocketmq.wire.codes import Request, Response
from qmesh.protocols.rocketmq.wire.errors import Malformed, Refusal, quoted
from qmesh.protocols.rocketmq.wire.fastjson import encode_body
from qmesh.protocols.rocketmq.wire.frames import Command

_ATTRIBUTES_LENGTH_MAX = 1024


class Admin:
    def __init__(self, broker: Broker, catalog: Catalog, offsets: Offsets) -> None:
        self._broker = broker
        self._catalog = catalog
        self._offsets = offsets
        self.handlers: Handlers = {
            Request.UPDATE_AND_CREATE_TOPIC: self._update_topic,
            Request.DELETE_TOPIC_IN_BROKER: self._delete_topic,
            Request.GET_TOPIC_CONFIG: self._topic,
            Request.GET_ALL_TOPIC_CONFIG: self._topics,
            Request.GET_SYSTEM_TOPIC_LIST_FROM_BROKER: self._built_in_topics,
            Request.UPDATE_AND_CREATE_SUBSCRIPTIONGROUP: self._update_group,
            Request.DELETE_SUBSCRIPTIONGROUP: self._delete_group,
            Request.GET_SUBSCRIPTIONGROUP_CONFIG: self._group,
            Request.GET_ALL_SUBSCRIPTIONGROUP_CONFIG: self._groups,
            Request.UPDATE_BROKER_CONFIG: self._update_broker,
        }

    async def _update_topic(self, connection: Connection, request: Command) -> Command:
        name = request.text("topic")
        before = self._catalog.topic_config(name)
        config = TopicConfig(
            name,
            request.integer("readQueueNums"),
            request.integer("writeQueueNums"),
            request.integer("perm"),
            order=request.boolean("order"),
            attributes=_changed(before.attributes if before else {}, request.fields.get("attributes", "")),
        )
        self._catalog.declare_topic(config)
        return await self._when_stored(request)

    async def _delete_topic(self, connection: Connection, request: Command) -> Command:
        self._broker.topics.delete(request.text("topic"))
        return await self._when_stored(request)

    def _topic(self, connection: Connection, request: Command) -> Command:
        return request.reply(body=encode_body(config_of(self._catalog.topic(request.text("topic")))))

    def _topics(self, connection: Connection, request: Command) -> Command:
        seen = {name: each for name, each in self._catalog.topic_configs().items() if sees_topic(connection.user, name)}
        return request.reply(body=encode_body(TopicConfigs(seen)))

    def _built_in_topics(self, connection: Connection, request: Command) -> Command:
        seen = [name for name in self._catalog.built_in if sees_topic(connection.user, name)]
        return request.reply(body=encode_body(TopicList(seen)))

    async def _update_group(self, connection: Connection, request: Command) -> Command:
        self._catalog.declare_group(body_of(request, GroupConfig))
        return await self._when_stored(request)

    async def _delete_group(self, connection: Connection, request: Command) -> Command:
        name = request.text("groupName")
        self._catalog.delete_group(name)
        if request.boolean("cleanOffset"):
            self._offsets.forget_group(name)
        return await self._when_stored(request)

    def _group(self, connection: Connection, request: Command) -> Command:
        name = request.text("group")
        if name not in self._catalog.groups:
            raise Refusal(Response.SUBSCRIPTION_GROUP_NOT_EXIST, f"the group {quoted(name)} does not exist")
        return request.reply(body=encode_body(self._catalog.groups[name]))

    def _groups(self, connection: Connection, request: Command) -> Command:
        seen = {name: each for name, each in self._catalog.groups.items() if sees_group(connection.user, name)}
        body = {"subscriptionGroupTable": seen, "dataVersion": DataVersion()}
        return request.reply(body=encode_body(body))

    def _update_broker(self, connection: Connection, request: Command) -> Command:
        raise Refusal(Response.NO_PERMISSION, "settings don't change over this port: restart qmesh with new options")

    async def _when_stored(self, request: Command) -> Command:
        await synced(self._broker)
        return request.reply()


def _changed(attributes: dict[str, str], changes: str) -> dict[str, str]:
    """Apply `+name=value,-name`."""
    attributes = dict(attributes)
    for change in filter(None, changes.split(",")):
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
