"""A consumer's place in its group, which decides the queues it holds. Lives on the loop.

One coroutine goes round and round: routes, heartbeats, members, holdings. News from a broker starts the next round
early. Rounds are frequent while something is missing or has just changed, and then space out.
"""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

from qmesh.client.errors import ClientError, LoginRefusedError, RequestTimeoutError, UnreachableError
from qmesh.client.rocketmq.allocation import allocate
from qmesh.client.rocketmq.connections import Connection
from qmesh.client.rocketmq.filters import are_alike
from qmesh.client.rocketmq.holdings import Holdings
from qmesh.client.rocketmq.inbox import Inbox
from qmesh.client.rocketmq.instance import Member
from qmesh.client.rocketmq.offsets import BrokerOffsets, LocalOffsets
from qmesh.client.rocketmq.routes import Route
from qmesh.client.rocketmq.terms import Place, Terms
from qmesh.client.tasks import Backoff, Complaints, Tasks, Wakeup, attempt_all, gather, log, sleep
from qmesh.net import Address
from qmesh.protocols.rocketmq.wire.bodies import CheckClient, MessageQueue, ResetOffsets, Subscription, by_queue
from qmesh.protocols.rocketmq.wire.codes import Request
from qmesh.protocols.rocketmq.wire.errors import quoted
from qmesh.protocols.rocketmq.wire.fastjson import decode_body, encode_body
from qmesh.protocols.rocketmq.wire.frames import Command
from qmesh.protocols.rocketmq.wire.names import retry_topic

ROUND_SECONDS_MAX = 5.0
ROUND_SECONDS_UNSETTLED = 0.4
HANDOVER_SECONDS = 0.2
"""How long a queue's last owner is given to commit, which saves most duplicates."""

_ROUTE_AGE_MAX = 0.1


class _Share(NamedTuple):
    queues: list[MessageQueue]
    members: int


class ConsumerMember(Member):
    holdings: Holdings

    def __init__(self, terms: Terms, inbox: Inbox, local: LocalOffsets | None, on_fill: Callable[[], None]) -> None:
        super().__init__(terms.identity())
        self._terms = terms
        self._inbox = inbox
        self._local = local
        self._on_fill = on_fill
        self._routes: dict[str, Route] = {}
        self._first_routes: dict[str, Route] = {}
        self._members_seen: set[str] = set()
        self._is_started = False
        self.refused_login: LoginRefusedError | None = None
        """Why the latest round failed, if that is why."""

    def prepare(self) -> None:
        self._loop, self._brokers = self.instance.loop, self.instance.brokers
        self._news = Wakeup(self._loop)
        self._rounds = Tasks(self._loop)
        self._complaints = Complaints(self._loop)
        store = self._local or BrokerOffsets(self._brokers, self.group)
        self.holdings = Holdings(self.instance, self._terms, self._inbox, store, self._on_fill, self._wake_soon)
        self._is_started = True

    async def start(self, wait: bool) -> None:
        """With `wait`, hold the first round now, and raise if no name server answers or a broker refuses."""
        if wait:
            routes = await gather(map(self.instance.routes.for_reading, self._terms.subscriptions))
            for subscription, route in zip(self._terms.subscriptions.values(), routes, strict=True):
                await gather(self._check_terms(subscription, broker) for broker in route.brokers)
            await self._round()
            if self.refused_login:
                raise self.refused_login
        self._rounds.spawn(self._go_round())

    async def stop(self, grace: float) -> None:
        await self.holdings.release_all(grace)
        self._is_started = False
        self._rounds.cancel()

    async def seek(self, place: Place | int, queue: MessageQueue | None) -> None:
        if queue is not None and queue not in self.holdings.readers:
            raise ClientError(f"{queue} is not in this consumer's assignment")
        await self.holdings.seek(place, list(self.holdings.readers) if queue is None else [queue])

    async def lag(self) -> int:
        await self.holdings.commit()
        own_offsets = self._local.offsets if self._local else {}
        return await self._brokers.lag(self.group, self._terms.subscriptions, own_offsets)

    def connection_lost(self, address: Address) -> None:
        self.holdings.connection_lost(address)
        self._wake_soon()

    def serve(self, connection: Connection, request: Command) -> Command | None:
        if not self._is_started or request.fields.get("consumerGroup", request.fields.get("group")) != self.group:
            return None
        readers = self.holdings.readers
        match request.code:
            case Request.NOTIFY_CONSUMER_IDS_CHANGED:
                self._wake_soon()
            case Request.RESET_CONSUMER_CLIENT_OFFSET:
                for queue, offset in by_queue(decode_body(request.body, ResetOffsets).offset_table).items():
                    if queue in readers:
                        readers[queue].seek(offset)
                        readers[queue].approved = offset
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
                for queue, reader in self.holdings.readers.items()
            },
            "properties": {
                "PROP_CONSUME_TYPE": self._terms.identity().consume_type,
                "PROP_CONSUMEORDERLY": str(self._terms.ordered).lower(),
            },
            "subscriptionSet": list(self._terms.subscriptions.values()),
        }

    def _wake_soon(self) -> None:
        self._loop.execute(self._news.set)

    async def _check_terms(self, subscription: Subscription, broker: str) -> None:
        # The rounds will report a broker that is down, and reach it when it is back.
        with contextlib.suppress(UnreachableError, RequestTimeoutError):
            await self.instance.announce(self, broker)
            if subscription.expression_type != "TAG":
                check = CheckClient(subscription, self.instance.client_id, self.group)
                await self._brokers.ask(broker, Request.CHECK_CLIENT_CONFIG, {}, check)

    async def _go_round(self) -> None:
        backoff = Backoff(0.1, ROUND_SECONDS_MAX)
        while self._is_started:
            routes = dict(self._routes)
            is_settled = await self._round()
            if routes != self._routes or not is_settled:
                backoff.reset()
            pause = backoff.next() if is_settled else ROUND_SECONDS_UNSETTLED
            await self._news.wait(ROUND_SECONDS_MAX if self.refused_login else pause)

    async def _round(self) -> bool:
        """Return whether everything is as it should be. Where a question gets no answer, the last answer stands."""
        outcomes: list[object] = []
        outcomes += await attempt_all(map(self._refresh_route, self._terms.subscriptions))
        brokers = {broker for route in self._routes.values() for broker in route.brokers}
        heartbeats = await attempt_all(self.instance.announce(self, broker) for broker in brokers)
        failing = {broker for broker, fault in zip(brokers, heartbeats, strict=True) if fault is not None}
        shares = await attempt_all(self._share_of(route, failing) for route in self._routes.values())
        outcomes += [*heartbeats, *shares]

        wanted: dict[MessageQueue, Place] = {}
        for topic, share in zip(self._routes, shares, strict=True):
            held = [queue for queue in self.holdings.readers if queue.topic == topic]
            wanted |= {queue: self._start_of(queue) for queue in (share.queues if isinstance(share, _Share) else held)}
        self.holdings.keep_only(wanted)
        is_shared = any(isinstance(share, _Share) and share.members > 1 for share in shares)
        if is_shared and not self._terms.uses_locks and wanted.keys() - self.holdings.readers.keys():
            await sleep(self._loop, HANDOVER_SECONDS)
        outcomes += await attempt_all([self.holdings.take(wanted)])

        faults = [outcome for outcome in outcomes if isinstance(outcome, ClientError)]
        self.refused_login = next((fault for fault in faults if isinstance(fault, LoginRefusedError)), None)
        if self.refused_login:
            self._inbox.interrupt()
        for fault in faults:
            self._complaints.warn(f"The consumer of the group {self.group!r} will keep trying", fault)
        is_complete = all(route.brokers for route in self._routes.values())
        return not faults and is_complete and wanted.keys() == self.holdings.readers.keys() and self.holdings.is_settled

    async def _refresh_route(self, topic: str) -> None:
        self._routes[topic] = await self.instance.routes.for_reading(topic, _ROUTE_AGE_MAX)
        self._first_routes.setdefault(topic, self._routes[topic])

    async def _share_of(self, route: Route, failing: set[str]) -> _Share:
        if self._terms.broadcast or not route.readable:
            return _Share(list(route.readable), 1)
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
                return _Share(allocate(route.readable, members, client_id), len(members))
            # The broker has dropped this member, as it does after a long pause.
            self._brokers.connection(broker).announced.pop(self, None)
        raise fault

    async def _compare_filters(self, broker: str, members: list[str]) -> None:
        """An Apache broker lets members differ, and each then skips what the others wanted from its queues."""
        newcomers, self._members_seen = set(members) - self._members_seen, set(members)
        if not newcomers or len(members) == 1:
            return
        with contextlib.suppress(ClientError):
            theirs = await self._brokers.subscriptions(broker, self.group)
            if not are_alike(theirs.values(), self._terms.subscriptions.values()):
                log.error("Members of the group %r differ in topics or filters, so messages are skipped", self.group)

    def _start_of(self, queue: MessageQueue) -> Place:
        """Starting last skips what came before this consumer. A queue that has appeared since holds none of that."""
        is_new = queue not in self._first_routes[queue.topic].readable
        if queue.topic == retry_topic(self.group) or (is_new and self._terms.start_from == "last"):
            return "first"
        return self._terms.start_from
