"""Transactional sends: verdicts, and asking producers for those that don't come."""

from twisted.logger import Logger

from qmesh.broker import Broker, DelayedCall, HalfMessage, Message, Right, Topic, topic_resource
from qmesh.protocols.rocketmq.server.catalog import UNSETTLED_TOPIC, Catalog
from qmesh.protocols.rocketmq.server.connection import Connection
from qmesh.protocols.rocketmq.server.members import Members
from qmesh.protocols.rocketmq.server.payload import to_message, to_record
from qmesh.protocols.rocketmq.server.requests import Handlers
from qmesh.protocols.rocketmq.server.rights import may
from qmesh.protocols.rocketmq.server.sessions import as_refusal
from qmesh.protocols.rocketmq.server.settings import RocketMQSettings
from qmesh.protocols.rocketmq.wire.codes import Request, Response, SysFlag
from qmesh.protocols.rocketmq.wire.errors import Malformed, Refusal, quoted
from qmesh.protocols.rocketmq.wire.frames import Command
from qmesh.protocols.rocketmq.wire.ids import encode_offset_id
from qmesh.protocols.rocketmq.wire.properties import Property
from qmesh.protocols.rocketmq.wire.records import encode_record

_log = Logger("qmesh.rocketmq")


class Transactions:
    def __init__(self, broker: Broker, settings: RocketMQSettings, catalog: Catalog, members: Members) -> None:
        self._broker = broker
        self._halves = broker.half_messages
        self._settings = settings
        self._catalog = catalog
        self._members = members
        self._interval_ms = int(1000 * settings.transaction_check_interval)
        self._calls: dict[int, DelayedCall] = {}
        self.handlers: Handlers = {Request.END_TRANSACTION: self._end}

    def start(self) -> None:
        """Producers need a heartbeat's time to come back after a restart, so no check is spent before that."""
        for half in self._halves.pending.values():
            self._check_after(half, max(self._first_wait_ms(half), self._interval_ms + 1))

    def prepare(
        self,
        connection: Connection,
        message: Message,
        group: str,
        topic: Topic,
        queue_id: int,
        check_after_ms: int | None,
    ) -> int:
        """Store a half message, and return the offset that its verdict must quote."""
        self._members.add_producer(connection, group)
        half = self._halves.prepare(message, group, topic.name, queue_id, check_after_ms)
        self._check_after(half, self._first_wait_ms(half))
        return half.offset

    def _end(self, connection: Connection, request: Command) -> Command | None:
        position, verdict = request.integer("commitLogOffset"), request.integer("commitOrRollback")
        if verdict not in (0, SysFlag.TRANSACTION_COMMIT, SysFlag.TRANSACTION_ROLLBACK):
            raise Malformed(f"commitOrRollback is 8 to commit, 12 to roll back or 0 for unknown, and not {verdict}")
        if not self._halves.is_open(position):
            raise Refusal(Response.ILLEGAL_OPERATION, f"no transaction is open at {position}: it may be settled")
        half, group = self._halves.pending[position], request.text("producerGroup")
        if (half.group, half.offset) != (group, request.integer("tranStateTableOffset")):
            raise Refusal(
                Response.ILLEGAL_OPERATION,
                f"the transaction at {position} is not of the group {quoted(group)}, or has another queue offset",
            )
        if not verdict:
            self._broker.scheduler.awaited.discard(position)
            return request.reply()

        def settled() -> None:
            self._stop_checking(half)
            self._broker.when_synced(lambda: finish(request.reply()))

        def place(message: Message) -> None:
            self._place(half, message)
            settled()

        def failed(error: Exception) -> None:
            self._report(half, error)
            finish(request.reply(as_refusal(error).code, remark=str(error)))

        def finish(response: Command) -> None:
            connection.answer(request, response)
            connection.end_work()

        connection.begin_work()
        if verdict == SysFlag.TRANSACTION_COMMIT:
            self._halves.commit(half, place, failed)
        else:
            self._halves.roll_back(half)
            settled()
        return None

    def _place(self, half: HalfMessage, message: Message) -> None:
        if topic := self._broker.topics.get(half.topic):
            topic.republish(half.partition % len(topic.partitions), message)
        else:
            self._park(half, message, "its topic was deleted before its commit")

    def _park(self, half: HalfMessage, message: Message, reason: str) -> None:
        record = to_record(message)
        record.topic = UNSETTLED_TOPIC
        record.properties |= {Property.REAL_TOPIC: half.topic, Property.REAL_QUEUE_ID: str(half.partition)}
        self._catalog.own_topic(UNSETTLED_TOPIC).republish(0, to_message(record))
        self._stop_checking(half)
        _log.warn(
            "The transactional message {key} of the group {half.group} for the topic {half.topic} is kept in the "
            "topic {kept_in}, since {reason}",
            key=quoted(record.properties.get(Property.UNIQUE_KEY)),
            half=half,
            kept_in=UNSETTLED_TOPIC,
            reason=reason,
        )

    def _first_wait_ms(self, half: HalfMessage) -> int:
        default_ms = int(1000 * self._settings.transaction_check_after)
        age_ms = max(self._broker.scheduler.now_ms() - half.time_ms, 0)
        return (default_ms if half.check_after_ms is None else half.check_after_ms) - age_ms

    def _check_after(self, half: HalfMessage, delay_ms: int) -> None:
        self._stop_checking(half)
        position = half.position
        self._calls[position] = self._broker.scheduler.call_later(delay_ms, lambda: self._check(position))

    def _stop_checking(self, half: HalfMessage) -> None:
        self._broker.scheduler.awaited.discard(half.position)
        if call := self._calls.pop(half.position, None):
            call.cancel()

    def _check(self, position: int) -> None:
        half = self._halves.pending[position]
        self._check_after(half, self._interval_ms)

        def failed(error: Exception) -> None:
            self._report(half, error)

        if half.check_count >= self._settings.transaction_checks_max:
            reason = f"{half.check_count} checks brought no verdict"
            self._halves.commit(half, lambda message: self._park(half, message, reason), failed)
        else:
            if (
                self._broker.alarm.blocked_reason is None
            ):  # On a full disk a commit can fail, through no fault of the producer.
                self._halves.count_check(half)
            if self._members.producers(half.group):
                self._halves.read(half, lambda message: self._ask(half, message), failed)

    def _ask(self, half: HalfMessage, message: Message | None) -> None:
        """Anyone may join a producer group, so only those who could have sent the message get to see it."""
        producers = [
            each
            for each in self._members.producers(half.group)
            if each.channel.is_writable and may(each.user, Right.WRITE, topic_resource(half.topic))
        ]
        if message is None or not producers:
            return
        producer = producers[half.check_count % len(producers)]
        record = to_record(message)
        record.queue_id, record.queue_offset, record.store_host = half.partition, half.offset, producer.store_host
        record.properties |= {
            Property.PRODUCER_GROUP: half.group,
            Property.TRANSACTION_CHECK_TIMES: str(half.check_count + 1),
        }
        key = record.properties.get(Property.UNIQUE_KEY, "")
        fields = {
            "topic": half.topic,
            "tranStateTableOffset": str(half.offset),
            "commitLogOffset": str(half.position),
            "msgId": key,
            "transactionId": key,
            "offsetMsgId": encode_offset_id(producer.store_host, half.position),
            "bname": self._settings.broker_name,
        }
        self._broker.scheduler.awaited.add(half.position)
        producer.notify(Command(Request.CHECK_TRANSACTION_STATE, fields, encode_record(record)))

    def _report(self, half: HalfMessage, error: Exception) -> None:
        _log.error("A transaction for the topic {half.topic} stays open: {error}", half=half, error=error)
