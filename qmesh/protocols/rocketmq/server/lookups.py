"""Finding messages by id and by key."""

from typing import Final

from qmesh.broker import Broker, Entry, Message, Partition, Right, User, topic_resource
from qmesh.broker.deferreds import result_of
from qmesh.protocols.formats import ROCKETMQ
from qmesh.protocols.rocketmq.server.catalog import Catalog
from qmesh.protocols.rocketmq.server.connection import Connection
from qmesh.protocols.rocketmq.server.payload import join_records, properties_of
from qmesh.protocols.rocketmq.server.requests import Handlers
from qmesh.protocols.rocketmq.server.rights import may
from qmesh.protocols.rocketmq.wire.codes import Request, Response
from qmesh.protocols.rocketmq.wire.errors import Refusal, quoted
from qmesh.protocols.rocketmq.wire.frames import Command
from qmesh.protocols.rocketmq.wire.properties import Property, decode_properties

FOUND_COUNT_MAX: Final = 64
FOUND_BYTES_MAX: Final = 8 * 1024 * 1024


class Lookups:
    def __init__(self, broker: Broker, catalog: Catalog) -> None:
        self._broker = broker
        self._catalog = catalog
        self.handlers: Handlers = {Request.VIEW_MESSAGE_BY_ID: self._by_id, Request.QUERY_MESSAGE: self._by_key}

    async def _by_id(self, connection: Connection, request: Command) -> Command:
        partition, entry = await locate(self._broker, connection.user, request.integer("offset"))
        return request.reply(body=record_of(self._broker, connection, partition, entry))

    async def _by_key(self, connection: Connection, request: Command) -> Command:
        """The newest, if there are more than may be sent."""
        topic, key = self._catalog.topic(request.text("topic")), request.text("key")
        times_ms = range(request.integer("beginTimestamp"), request.integer("endTimestamp") + 1)
        count_max = min(max(request.integer("maxNum"), 1), FOUND_COUNT_MAX)

        def has_key(message: Message) -> bool:
            properties = decode_properties(properties_of(self._broker.codecs.convert(message, ROCKETMQ.id)))
            return key == properties.get(Property.UNIQUE_KEY) or key in properties.get(Property.KEYS, "").split()

        found: list[tuple[Partition, Entry]] = []
        for partition in list(topic.partitions):
            entries = await result_of(partition.search, key.encode(), has_key, times_ms, count_max)
            found += [(partition, entry) for entry in entries]
            found = sorted(found, key=lambda each: -each[1][1].position)[:count_max]
            while sum(len(message.payload) for _, (_, message) in found) > FOUND_BYTES_MAX:
                found.pop()
        if not found:
            raise Refusal(Response.QUERY_NOT_FOUND, f"no message of {topic} in that time has the key {quoted(key)}")
        fields = {
            "indexLastUpdateTimestamp": str(self._broker.scheduler.now_ms()),
            "indexLastUpdatePhyoffset": str(found[0][1][1].position),
        }
        records = [record_of(self._broker, connection, partition, entry) for partition, entry in reversed(found)]
        return request.reply(fields=fields, body=b"".join(records))


async def locate(broker: Broker, user: User, position: int) -> tuple[Partition, Entry]:
    """A message that the user may read. A refusal doesn't name its topic, which the user may not see."""
    found: tuple[Partition, Entry] | None = await result_of(broker.topics.locate, position)
    if found is None:
        raise Refusal(
            Response.SYSTEM_ERROR,
            f"no topic has a message at {position}. A delayed or transactional message gets a new id when it is "
            "delivered: look for it by its unique key",
        )
    if not may(user, Right.READ, topic_resource(found[0].topic.name)):
        raise Refusal(
            Response.NO_PERMISSION,
            f"read access to the topic of the message at {position} refused for user {user.name!r}: "
            "`qmesh user permit` grants it",
        )
    return found


def record_of(broker: Broker, connection: Connection, partition: Partition, entry: Entry) -> bytes:
    entry = entry[0], broker.codecs.convert(entry[1], ROCKETMQ.id)
    return join_records([entry], partition.topic.name, partition.index, connection.packed_store_host)
