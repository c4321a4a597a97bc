"""A consumer's membership of its group, and the rebalancing that assigns its queues. Used on the loop.

Each rebalance refreshes the routes, sends heartbeats, lists the members and allocates the queues. A broker's
notification starts one early. They are frequent while something is missing or has just changed, and then back off.
"""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

from qmesh.client.errors import ClientError, LoginRefusedError, RequestTimeoutError, UnreachableError
from qmesh.client.rocketmq.assigned_queues import AssignedQueues
from qmesh.client.rocketmq.brokers import Brokers
from qmesh.client.rocketmq.connections import Connection, ServerKind
from qmesh.client.rocketmq.consumer_config import ConsumerConfig, Position
from qmesh.client.rocketmq.filters import are_alike
from qmesh.client.rocketmq.inbox import Inbox
from qmesh.client.rocketmq.instance import Member
from qmesh.client.rocketmq.offsets import LocalOffsets, OffsetStore
from qmesh.client.rocketmq.routes import Route
from qmesh.client.tasks import Backoff, Tasks, ThrottledLogger, Wakeup, attempt_all, gather, log, sleep
from qmesh.net import Address
from qmesh.protocols.rocketmq.wire.allocation import allocate
from qmesh.protocols.rocketmq.wire.bodies import CheckClient, MessageQueue, ResetOffsets, Subscription, by_queue
from qmesh.protocols.rocketmq.wire.codes import Request
from qmesh.protocols.rocketmq.wire.errors import quoted
from qmesh.protocols.rocketmq.wire.fastjson import decode_body, encode_body
from qmesh.protocols.rocketmq.wire.frames import Command
from qmesh.topic_names import retry_topic

REBALANCE_SECONDS_MAX = 5.0
REBALANCE_SECONDS_INCOMPLETE = 0.4
HANDOVER_SECONDS = 0.2
"""How long a queue's last owner is given to commit, which saves most duplicates."""

_ROUTE_AGE_MAX = 0.1


class _Allocation(NamedTuple):
    queues: list[MessageQueue]
    members: int


class ConsumerMember(Member):
    assigned: AssignedQueues

    def __init__(
        self, config: ConsumerConfig, inbox: Inbox, local: LocalOffsets | None, on_fill: Callable[[], None]
    ) -> None:
        super().__init__(config.heartbeat_data())
        self._config = config
        self._inbox = inbox
        self._local = local
        self._on_fill = on_fill
        self._routes: dict[str, Route] = {}
        self._first_routes: dict[str, Route] = {}
        self._members_seen: set[str] = set()
        self._is_started = False
        self.refused_login: LoginRefusedError | None = None
        """The error of the latest rebalance, if that was a refused login."""

    def prepare(self, make_offsets: Callable[[Brokers], OffsetStore]) -> None:
        self._loop, self._brokers = self.instance.loop, self.instance.brokers
        self._wakeup = Wakeup(self._loop)
        self._rebalancing = Tasks(self._loop)
        self._throttled_log = ThrottledLogger(self._loop)
        store = self._local or make_offsets(self._brokers)
        self.assigned = AssignedQueues(self.instance, self._config, self._inbox, store, self._on_fill, self._wake_soon)
        self._is_started = True

    async def start(self, wait: bool) -> None:
        """With `wait`, rebalance once now, and raise if no name server answers or a broker refuses."""
        if wait:
            routes = await gather(map(self.instance.routes.for_reading, self._config.subscriptions))
            for subscription, route in zip(self._config.subscriptions.values(), routes, strict=True):
                await gather(self._check_subscription(subscription, broker) for broker in route.brokers)
            await self._rebalance()
            if self.refused_login:
                raise self.refused_login
        self._rebalancing.spawn(self._keep_rebalancing())

    async def stop(self, grace: float) -> None:
        await self.assigned.release_all(grace)
        self._is_started = False
        self._rebalancing.cancel()

    async def seek(self, place: Position | int, queue: MessageQueue | None) -> None:
        if queue is not None and queue not in self.assigned.readers:
            raise ClientError(f"{queue} is not in this consumer's assignment")
        await self.assigned.seek(place, list(self.assigned.readers) if queue is None else [queue])

    async def lag(self) -> int:
        await self.assigned.commit()
        own_offsets = self._local.offsets if self._local else {}
        return await self._brokers.lag(self.group, self._config.subscriptions, own_offsets)

    def connection_lost(self, address: Address) -> None:
        self.assigned.connection_lost(address)
        self._wake_soon()

    def serve(self, connection: Connection, request: Command) -> Command | None:
        if not self._is_started or request.fields.get("consumerGroup", request.fields.get("group")) != self.group:
            return None
        readers = self.assigned.readers
        match request.code:
            case Request.NOTIFY_CONSUMER_IDS_CHANGED:
                self._wake_soon()
            case Request.RESET_CONSUMER_CLIENT_OFFSET:
                for queue, offset in by_queue(decode_body(request.body, ResetOffsets).offset_table).items():
                    if queue in readers:
                        readers[queue].seek(offset)
                        readers[queue].to_commit = offset
            case Request.GET_CONSUMER_STATUS_FROM_CLIENT:
                table = {queue: readers[queue].position for queue in readers if queue.topic == request.text("topic")}
                return request.reply(body=encode_body({"messageQueueTable": table}))
            case Request.GET_CONSUMER_RUNNING_INFO:
                return request.reply(body=encode_body(self._running_info()))
        return request.reply()

    def _running_info(self) -> dict[str, object]:
        """What `mqadmin consumerStatus` and `consumerProgress` show."""
        return {
            "mqTable": {
                queue: {"commitOffset": reader.position, "cachedMsgCount": len(reader.buffer.unfinished)}
                for queue, reader in self.assigned.readers.items()
            },
            "properties": {
                "PROP_CONSUME_TYPE": self._config.heartbeat_data().consume_type,
                "PROP_CONSUMEORDERLY": str(self._config.ordered).lower(),
            },
            "subscriptionSet": list(self._config.subscriptions.values()),
        }

    def _wake_soon(self) -> None:
        self._loop.execute(self._wakeup.set)

    async def _check_subscription(self, subscription: Subscription, broker: str) -> None:
        # A later rebalance will report a broker that is down, and reach it when it is back.
        with contextlib.suppress(UnreachableError, RequestTimeoutError):
            await self.instance.send_heartbeat(self, broker)
            if await self._brokers.kind_of(broker) is not ServerKind.QMESH:
                await self._brokers.require_group(broker, self.group, subscription.topic)
            if subscription.expression_type != "TAG":
                check = CheckClient(subscription, self.instance.client_id, self.group)
                await self._brokers.ask(broker, Request.CHECK_CLIENT_CONFIG, {}, check)

    async def _keep_rebalancing(self) -> None:
        backoff = Backoff(0.1, REBALANCE_SECONDS_MAX)
        while self._is_started:
            routes = dict(self._routes)
            is_settled = await self._rebalance()
            if routes != self._routes or not is_settled:
                backoff.reset()
            pause = backoff.next() if is_settled else REBALANCE_SECONDS_INCOMPLETE
            await self._wakeup.wait(REBALANCE_SECONDS_MAX if self.refused_login else pause)

    async def _rebalance(self) -> bool:
        """Return whether the assignment is complete. Where a request fails, its previous answer stays in use."""
        outcomes: list[object] = []
        outcomes += await attempt_all(map(self._refresh_route, self._config.subscriptions))
        brokers = {broker for route in self._routes.values() for broker in route.brokers}
        heartbeats = await attempt_all(self.instance.send_heartbeat(self, broker) for broker in brokers)
        failing = {broker for broker, fault in zip(brokers, heartbeats, strict=True) if fault is not None}
        allocations = await attempt_all(self._allocate(route, failing) for route in self._routes.values())
        outcomes += [*heartbeats, *allocations]

        wanted: dict[MessageQueue, Position] = {}
        for topic, allocation in zip(self._routes, allocations, strict=True):
            held = [queue for queue in self.assigned.readers if queue.topic == topic]
            wanted |= {
                queue: self._start_of(queue)
                for queue in (allocation.queues if isinstance(allocation, _Allocation) else held)
            }
        self.assigned.keep_only(wanted)
        is_shared = any(isinstance(allocation, _Allocation) and allocation.members > 1 for allocation in allocations)
        if is_shared and not self._config.uses_locks and wanted.keys() - self.assigned.readers.keys():
            await sleep(self._loop, HANDOVER_SECONDS)
        outcomes += await attempt_all([self.assigned.take(wanted)])

        faults = [outcome for outcome in outcomes if isinstance(outcome, ClientError)]
        self.refused_login = next((fault for fault in faults if isinstance(fault, LoginRefusedError)), None)
        if self.refused_login:
            self._inbox.waiters.wake()
        for fault in faults:
            self._throttled_log.warn(f"The consumer of the group {self.group!r} will keep trying", fault)
        is_complete = all(route.brokers for route in self._routes.values())
        return not faults and is_complete and wanted.keys() == self.assigned.readers.keys() and self.assigned.is_settled

    async def _refresh_route(self, topic: str) -> None:
        self._routes[topic] = await self.instance.routes.for_reading(topic, _ROUTE_AGE_MAX)
        self._first_routes.setdefault(topic, self._routes[topic])

    async def _allocate(self, route: Route, failing: set[str]) -> _Allocation:
        if self._config.broadcast or not route.readable:
            return _Allocation(list(route.readable), 1)
        client_id = self.instance.client_id
        fault = ClientError(quoted(self.notice) if self.notice else "no broker lists this consumer as a member yet")
        for broker in sorted(route.brokers, key=failing.__contains__):
            try:
                members = await self._brokers.members(broker, self.group)
            except ClientError as error:
                fault = error
                continue
            if client_id in members:
                await self._compare_filters(broker, members)
                return _Allocation(allocate(route.readable, members, client_id), len(members))
            # The broker has dropped this member, as it does after a long pause.
            self._brokers.connection(broker).heartbeat_at.pop(self, None)
        raise fault

    async def _compare_filters(self, broker: str, members: list[str]) -> None:
        """Log an error if members' subscriptions differ. Apache's broker allows that, and they then skip messages."""
        newcomers, self._members_seen = set(members) - self._members_seen, set(members)
        if not newcomers or len(members) == 1:
            return
        with contextlib.suppress(ClientError):
            theirs = await self._brokers.subscriptions(broker, self.group)
            if not are_alike(theirs.values(), self._config.subscriptions.values()):
                log.error("Members of the group %r differ in topics or filters, so messages are skipped", self.group)

    def _start_of(self, queue: MessageQueue) -> Position:
        """Where to start without a committed offset. A queue newer than this consumer is never started "last"."""
        is_new = queue not in self._first_routes[queue.topic].readable
        if queue.topic == retry_topic(self.group) or (is_new and self._config.start_from == "last"):
            return "first"
        return self._config.start_from
