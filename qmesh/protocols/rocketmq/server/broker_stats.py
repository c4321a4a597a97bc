"""The broker's statistics and settings under Apache's names, for `mqadmin`, rocketmq-exporter and the dashboard."""

import json
from datetime import date
from typing import Final

import qmesh
from qmesh.broker import Broker, Right
from qmesh.broker.runtime.history import DAY_MS, HOUR_MS, MINUTE_MS
from qmesh.broker.runtime.throughput import Throughput, Totals, start_of
from qmesh.broker.settings import MIB
from qmesh.protocols.rocketmq.server.connection import Connection
from qmesh.protocols.rocketmq.server.payload import REGION
from qmesh.protocols.rocketmq.server.requests import Handlers
from qmesh.protocols.rocketmq.wire.bodies import DataVersion, KeyValues
from qmesh.protocols.rocketmq.wire.codes import VERSION, Request, Response
from qmesh.protocols.rocketmq.wire.errors import Refusal, quoted
from qmesh.protocols.rocketmq.wire.fastjson import encode_body
from qmesh.protocols.rocketmq.wire.frames import Command
from qmesh.protocols.rocketmq.wire.records import BODY_BYTES_MAX

# The exporter drops every figure if one is missing. These describe pools, locks and buffers that qmesh doesn't have.
_ALWAYS_ZERO: Final = (
    *(
        f"{pool}ThreadPoolQueue{figure}"
        for pool in ("send", "pull", "query")
        for figure in ("Size", "Capacity", "HeadWaitTimeMills")
    ),
    *("pageCacheLockTimeMills", "dispatchBehindBytes", "dispatchMaxBuffer", "remainTransientStoreBufferNumbs"),
    "startAcceptSendRequestTimeStamp",
)
_NOT_MEASURED: Final = {
    "putMessageEntireTimeMax": -1,
    "getMessageEntireTimeMax": -1,
    "putMessageDistributeTime": "null",
}
_RATE_SPANS_MS: Final = (10_000, MINUTE_MS, 10 * MINUTE_MS)
_STATS_SPANS_MS: Final = {"statsMinute": MINUTE_MS, "statsHour": HOUR_MS, "statsDay": DAY_MS}


def recent(broker: Broker, counted: Throughput | None, span_ms: int) -> tuple[Totals, float]:
    """What was counted over about the last span, or since the broker started, and the seconds that this covers."""
    now_ms = broker.scheduler.monotonic_ms()
    start_ms = start_of(span_ms, now_ms)
    seconds = max(now_ms - max(start_ms, broker.topics.started_ms), 1) / 1000
    return (counted or Throughput()).since(start_ms), seconds


class BrokerStats:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._started_ms = broker.scheduler.now_ms()
        self._day = self._today()
        self._today_morning = self._yesterday_morning = (0, 0)  # the messages stored and delivered by then
        self.handlers: Handlers = {
            Request.GET_BROKER_RUNTIME_INFO: self._status,
            Request.GET_BROKER_CONFIG: _config,
            Request.VIEW_BROKER_STATS_DATA: _stats_data,
        }

    def watch_midnight(self) -> None:
        if (day := self._today()) != self._day:
            traffic = self._broker.traffic
            self._day, self._yesterday_morning = day, self._today_morning
            self._today_morning = traffic.topic_puts.messages, traffic.topic_gets.messages

    def _today(self) -> date:
        return date.fromtimestamp(self._broker.scheduler.now_ms() / 1000)

    def _status(self, connection: Connection, request: Command) -> Command:
        broker, now_ms = self._broker, self._broker.scheduler.now_ms()
        streams = (partition.stream for topic in broker.topics for partition in topic.partitions)
        hours, seconds = divmod((broker.scheduler.monotonic_ms() - broker.topics.started_ms) // 1000, 3600)
        status = {
            **dict.fromkeys(_ALWAYS_ZERO, 0),
            **_NOT_MEASURED,
            **self._traffic(),
            **self._storage(),
            "brokerActive": "true",
            "brokerVersion": VERSION,
            "brokerVersionDesc": f"qmesh-{qmesh.__version__}",
            "bootTimestamp": self._started_ms,
            "runtime": f"[ {hours // 24} days, {hours % 24} hours, {seconds // 60} minutes, {seconds % 60} seconds ]",
            "earliestMessageTimeStamp": min((s.extents[0].oldest_ms for s in streams if s.extents), default=now_ms),
            "delayedMessages": broker.timers.stream.live_count,
            "openTransactions": len(broker.half_messages.pending),
        }
        return request.reply(body=encode_body(KeyValues({name: str(value) for name, value in status.items()})))

    def _traffic(self) -> dict[str, object]:
        traffic = self._broker.traffic
        puts, gets, misses = traffic.topic_puts, traffic.topic_gets, traffic.topic_misses
        return {
            "msgPutTotalYesterdayMorning": self._yesterday_morning[0],
            "msgGetTotalYesterdayMorning": self._yesterday_morning[1],
            "msgPutTotalTodayMorning": self._today_morning[0],
            "msgGetTotalTodayMorning": self._today_morning[1],
            "msgPutTotalTodayNow": puts.messages,
            "msgGetTotalTodayNow": gets.messages,
            "putMessageTimesTotal": puts.messages,
            "putMessageSizeTotal": puts.bytes,
            "putMessageAverageSize": puts.bytes / max(puts.messages, 1),
            "putTps": self._rates("messages", puts),
            "getTransferedTps": self._rates("messages", gets),  # As 4.9 spells it.
            "getTransferredTps": self._rates("messages", gets),
            "getFoundTps": self._rates("times", gets),
            "getMissTps": self._rates("times", misses),
            "getTotalTps": self._rates("times", gets, misses),
        }

    def _rates(self, column: str, *counted: Throughput) -> str:
        spans = ([recent(self._broker, each, span_ms) for each in counted] for span_ms in _RATE_SPANS_MS)
        return " ".join(f"{sum(getattr(totals, column) / seconds for totals, seconds in span):.3f}" for span in spans)

    def _storage(self) -> dict[str, object]:
        store = self._broker.store
        used_share = 1 - store.free_bytes / store.total_bytes
        return {
            "commitLogDiskRatio": used_share,
            "consumeQueueDiskRatio": used_share,
            "commitLogDirCapacity": f"Total : {_size(store.total_bytes)}, Free : {_size(store.free_bytes)}.",
            "commitLogMinOffset": store.segments.all()[0].base,
            "commitLogMaxOffset": store.position,
            "remainHowManyDataToFlush": f"{store.position - store.synced_position} B",
        }


def _size(size_bytes: int) -> str:
    return f"{size_bytes / MIB:.1f} MiB"


def _stats_data(connection: Connection, request: Command) -> Command:
    name = request.text("statsName")
    counted, body = _counted(connection, name, request.text("statsKey")), {}
    for field, span_ms in _STATS_SPANS_MS.items():
        totals, seconds = recent(connection.session.broker, counted, span_ms)
        total = totals.bytes if name.endswith("_SIZE") else totals.messages
        body[field] = {"sum": total, "tps": total / seconds, "avgpt": total / max(totals.times, 1)}
    return request.reply(body=encode_body(body))


def _counted(connection: Connection, name: str, key: str) -> Throughput | None:
    """None if nothing has been counted yet."""
    broker, (topic_name, _, group) = connection.session.broker, key.partition("@")
    if name in ("BROKER_PUT_NUMS", "BROKER_GET_NUMS"):
        connection.user.check_administrator("the broker's statistics")
        if key == broker.settings.cluster:
            return broker.traffic.topic_puts if name == "BROKER_PUT_NUMS" else broker.traffic.topic_gets
    elif name in ("TOPIC_PUT_NUMS", "TOPIC_PUT_SIZE"):
        if partition := connection.topics.partition(key, 0):
            return partition.topic.puts
    elif name in ("GROUP_GET_NUMS", "GROUP_GET_SIZE", "SNDBCK_PUT_NUMS"):
        connection.topics.rights.check_group(Right.READ, group)
        if (partition := connection.topics.partition(topic_name, 0)) and group in broker.groups.settings:
            return (partition.topic.send_backs if name == "SNDBCK_PUT_NUMS" else partition.topic.gets).get(group)
    # With any other code, the exporter logs an error.
    raise Refusal(Response.SYSTEM_ERROR, f"the broker has no statistics {quoted(name)} for {quoted(key)}")


def _config(connection: Connection, request: Command) -> Command:
    """Only the settings that mean the same here, as a Java properties file."""
    broker = connection.session.broker
    settings, (host, port) = broker.settings, connection.store_host
    config = {
        "brokerClusterName": settings.cluster,
        "brokerName": connection.broker_name,
        "brokerId": 0,
        "brokerIP1": host,
        "listenPort": port,
        "regionId": REGION,
        "autoCreateTopicEnable": settings.auto_create_topics,
        "autoCreateSubscriptionGroup": True,
        "enablePropertyFilter": True,
        "traceOn": True,
        "traceTopicEnable": True,
        "flushDiskType": "SYNC_FLUSH",
        "fileReservedTime": settings.retention_ms // HOUR_MS,
        "maxMessageSize": min(settings.message_bytes_max, BODY_BYTES_MAX),
        "messageDelayLevel": " ".join(f"{seconds:g}s" for seconds in settings.delay_levels),
        "transactionTimeOut": round(1000 * settings.transaction_check_after),
        "transactionCheckInterval": round(1000 * settings.transaction_check_interval),
        "transactionCheckMax": settings.transaction_checks_max,
    }
    texts = {name: json.dumps(value).removeprefix('"').removesuffix('"') for name, value in config.items()}
    lines = (f"{name}={text}\n" for name, text in texts.items())
    return request.reply(fields={"version": encode_body(DataVersion()).decode()}, body="".join(lines).encode())
