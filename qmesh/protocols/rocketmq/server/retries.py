"""Messages that a consumer failed: they come back through its group's retry topic, and end as dead letters."""

from typing import Final

from qmesh.broker import Broker, Topic
from qmesh.broker.deferreds import synced
from qmesh.protocols.formats import ROCKETMQ
from qmesh.protocols.rocketmq.server.catalog import Catalog
from qmesh.protocols.rocketmq.server.connection import Connection
from qmesh.protocols.rocketmq.server.locks import QueueLeases
from qmesh.protocols.rocketmq.server.lookups import locate
from qmesh.protocols.rocketmq.server.payload import to_message, to_record
from qmesh.protocols.rocketmq.server.requests import Handlers
from qmesh.protocols.rocketmq.server.settings import RocketMQSettings
from qmesh.protocols.rocketmq.wire import names
from qmesh.protocols.rocketmq.wire.codes import Request
from qmesh.protocols.rocketmq.wire.frames import Command
from qmesh.protocols.rocketmq.wire.ids import encode_offset_id
from qmesh.protocols.rocketmq.wire.properties import Property

_FIRST_RETRY_LEVEL: Final = 3


class Retries:
    def __init__(self, broker: Broker, settings: RocketMQSettings, catalog: Catalog, leases: QueueLeases) -> None:
        self._broker = broker
        self._settings = settings
        self._catalog = catalog
        self._leases = leases
        self.handlers: Handlers = {Request.CONSUMER_SEND_MSG_BACK: self._send_back}

    def dead_letters_instead(self, topic: Topic, retries: int, retries_max: int | None) -> Topic | None:
        """Where a message that a consumer sends to its own retry topic must go, if it has been tried enough.

        An ordered consumer retries by itself, and sends only what it has given up.
        """
        if not topic.name.startswith(names.RETRY_PREFIX):
            return None
        group = self._catalog.group(topic.name.removeprefix(names.RETRY_PREFIX))
        is_spent = retries > (group.retry_max_times if retries_max is None else retries_max)
        if is_spent or self._leases.is_ordered(group.group_name):
            return self._catalog.own_topic(names.dead_letter_topic(group.group_name))
        return None

    async def _send_back(self, connection: Connection, request: Command) -> Command:
        partition, (_, message) = await locate(self._broker, connection.user, request.integer("offset"))
        group = self._catalog.group(request.text("group"))
        level, retries_max = request.integer("delayLevel"), request.integer("maxReconsumeTimes", group.retry_max_times)
        record = to_record(self._broker.codecs.convert(message, ROCKETMQ.id))
        record.properties.setdefault(Property.RETRY_TOPIC, partition.topic.name)
        record.properties.setdefault(
            Property.ORIGIN_MESSAGE_ID, encode_offset_id(connection.store_host, message.position)
        )
        if level < 0 or record.reconsume_times >= retries_max or group.retry_queue_nums <= 0:
            record.topic, due_ms = names.dead_letter_topic(group.group_name), None
        else:
            delay_ms = self._settings.level_delay_ms(level or _FIRST_RETRY_LEVEL + record.reconsume_times)
            record.topic, due_ms = names.retry_topic(group.group_name), self._broker.scheduler.due_after(delay_ms)
        record.reconsume_times += 1
        self._catalog.own_topic(record.topic).republish(0, to_message(record), due_ms)
        await synced(self._broker)
        return request.reply()
