"""Sends a producer's messages to their queues, and retries them until they time out. Used on the loop.

Small sends that are already waiting for the same queue are merged into one batch, and none is delayed for that. A send
has no timer of its own unless it must wait for a route or a retry.

An Apache broker stores one connection's requests on several threads, and a retry can be overtaken anywhere. So each
queue has only one request with ordered sends in flight, and the rest wait behind it.
"""

import functools
import random
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from twisted.internet.defer import Deferred

from qmesh.client.backlog import Backlog
from qmesh.client.errors import (
    BrokerError,
    ClientError,
    ConfigurationError,
    InvalidMessageError,
    NoRouteCause,
    NoRouteError,
    RequestTimeoutError,
    UnreachableError,
)
from qmesh.client.rocketmq.connections import Connection, ServerKind, explain
from qmesh.client.rocketmq.encoding import with_delay_level
from qmesh.client.rocketmq.instance import ClientInstance
from qmesh.client.rocketmq.message import SendResult
from qmesh.client.rocketmq.order_guard import OrderGuard, Scope
from qmesh.client.rocketmq.routes import Route
from qmesh.client.rocketmq.sends import STORED, Send, merge, send_request
from qmesh.client.tasks import Backoff, Tasks, ThrottledLogger, sleep
from qmesh.net import ScheduledTask
from qmesh.protocols.rocketmq.wire.bodies import MessageQueue
from qmesh.protocols.rocketmq.wire.codes import Response
from qmesh.protocols.rocketmq.wire.frames import ONEWAY, Command
from qmesh.protocols.rocketmq.wire.records import BatchEntry

AVOID_SECONDS = 5.0
"""How long new sends keep away from a broker that failed, if there is another."""

AVOID_SILENT_SECONDS = 30.0
"""Longer for one that timed out, since each try there costs a send."""

_ROUTE_AGE_MAX = 0.2
_TRANSIENT = {Response.SYSTEM_BUSY, Response.SERVICE_NOT_AVAILABLE, Response.FLOW_CONTROL, Response.GO_AWAY}
_PARTICULAR_TO_A_BROKER = {Response.SYSTEM_ERROR, Response.NO_PERMISSION, Response.TOPIC_NOT_EXIST}


class _Topic:
    def __init__(self, name: str, keyed_queues: tuple[MessageQueue, ...]) -> None:
        self.name = name
        self.route = Route()
        self.rotation: list[MessageQueue] = []
        self.turn = random.randrange(2**16)  # Or producers that send once would all use the same queue.
        self.turn_when_refreshed = -1
        self.keyed_queues = keyed_queues
        """Fixed by the user or the first ordered send, as a route shrinks while a broker is down, which moves keys."""
        self.ordered_sends: dict[MessageQueue, deque[Send]] = {}
        self.unrouted: dict[Send, ScheduledTask] = {}
        self.is_resolving = False
        self.route_error: ClientError | None = None


class SenderConfig(NamedTuple):
    group: str
    pending_max: int
    pending_bytes_max: int
    order_queues: Mapping[str, tuple[MessageQueue, ...]]
    stop_order: bool


class Sender:
    def __init__(
        self, instance: ClientInstance, tasks: Tasks, config: SenderConfig, on_route: Callable[[], None]
    ) -> None:
        self.backlog: Backlog[Send] = Backlog(
            instance.loop, self._accept, self._refuse, config.pending_max, config.pending_bytes_max
        )
        self._instance = instance
        self._loop = instance.loop
        self._now = instance.loop.clock.seconds
        self._tasks = tasks
        self._config = config
        self._on_route = on_route
        self._order_guard = OrderGuard(config.stop_order)
        self._topics: dict[str, _Topic] = {}
        self._avoided_until: dict[str, float] = {}
        self._unfinished: set[Send] = set()
        self._flushes: list[tuple[set[Send], Deferred[None]]] = []
        self._throttled_log = ThrottledLogger(instance.loop)

    @property
    def brokers(self) -> set[str]:
        return {broker for topic in self._topics.values() for broker in topic.route.brokers}

    async def flush(self) -> None:
        """Wait until every send accepted so far has succeeded or failed."""
        await self.backlog.wait_for_line()
        if self._unfinished:
            self._flushes.append((set(self._unfinished), flushed := Deferred[None]()))
            await flushed

    async def resume_order(self) -> None:
        """Flush, and then allow ordered sends again. The flush keeps an earlier send from overtaking the failed one."""
        await self.flush()
        self._order_guard.clear()

    def refresh_routes(self) -> None:
        """Renew the routes in use, and forget the rest."""
        for topic in list(self._topics.values()):
            if topic.turn != topic.turn_when_refreshed or topic.keyed_queues or topic.unrouted:
                topic.turn_when_refreshed = topic.turn
                self._start_resolving(topic)
            else:
                del self._topics[topic.name]

    def _topic(self, name: str) -> _Topic:
        if name not in self._topics:
            self._topics[name] = _Topic(name, self._config.order_queues.get(name, ()))
        return self._topics[name]

    def _accept(self, sends: list[Send]) -> None:
        self._unfinished.update(sends)
        now = self._now()
        gathered: defaultdict[MessageQueue, deque[Send]] = defaultdict(deque)
        for send in sends:
            send.deadline = now + send.timeout
            if send.may_merge and send.pick is None and (topic := self._topics.get(send.topic)) and topic.rotation:
                send.queue = self._next_queue(topic, send, now)
                gathered[send.queue].append(send)
            else:
                self._dispatch(send, now)
        for waiting in gathered.values():
            while waiting:
                self._transmit(merge(waiting) if len(waiting) > 1 else waiting.pop(), now)

    def _refuse(self, send: Send, error: ClientError) -> None:
        """Fail a send that found no room in the backlog."""
        if send.is_ordered:
            self._order_guard.record(send.topic, [send], error)
        self._report(send, error)

    def _dispatch(self, send: Send, now: float) -> None:
        if send.is_ordered and self._refuse_if_stopped(send, send.topic):
            return
        topic = self._topics.get(send.topic) or self._topic(send.topic)
        if not topic.rotation:
            topic.unrouted[send] = self._loop.schedule(send.deadline - now, self._give_up_routing, topic, send)
            self._start_resolving(topic)
        elif send.pick is None:
            send.queue = self._next_queue(topic, send, now)
            self._transmit(send, now)
        else:
            topic.keyed_queues = topic.keyed_queues or topic.route.ordered
            try:
                send.queue = send.pick(topic.keyed_queues)
                if not isinstance(send.queue, MessageQueue) or send.queue.topic != topic.name:
                    raise ConfigurationError(f"{send.queue!r} is not a queue of the topic {topic.name!r}")
            except Exception as error:
                self._fail(send, error)
            else:
                if not send.is_ordered:
                    self._transmit(send, now)
                elif not self._refuse_if_stopped(send, send.queue):
                    self._enqueue_ordered(topic, send)

    def _refuse_if_stopped(self, send: Send, scope: Scope) -> bool:
        if (refusal := self._order_guard.refusal(scope)) is not None:
            self._fail(send, refusal)
        return refusal is not None

    def _next_queue(self, topic: _Topic, send: Send, now: float) -> MessageQueue:
        topic.turn += 1
        queues = topic.rotation
        if self._avoided_until or send.failed_at:
            self._avoided_until = {name: until for name, until in self._avoided_until.items() if until > now}
            untried = [queue for queue in queues if queue.broker_name not in send.failed_at] or queues
            queues = [queue for queue in untried if queue.broker_name not in self._avoided_until] or untried
        return queues[topic.turn % len(queues)]

    def _transmit(self, send: Send, now: float) -> None:
        address = self._instance.routes.masters.get(send.queue.broker_name)
        if address is None:
            cure = "start it or, if it is gone for good, restart the name servers and then this producer"
            trouble = f"no master of the broker {send.queue.broker_name!r} is registered: {cure}"
            self._retry(send, UnreachableError(trouble))
            return
        send.address = address
        connection = self._instance.connections.to(address)
        if send.has_timer and connection.kind in (None, ServerKind.APACHE_4):
            self._tasks.spawn(self._submit_with_timer(connection, send))
        else:
            self._submit(connection, send, send.entry, now)

    async def _submit_with_timer(self, connection: Connection, send: Send) -> None:
        try:
            kind = await connection.find_kind(send.deadline - self._now())
            entry = with_delay_level(send.entry) if kind is ServerKind.APACHE_4 else send.entry
        except InvalidMessageError as error:
            self._fail(send, error)
        except ClientError as error:
            self._retry(send, error)
        else:
            self._submit(connection, send, entry, self._now())

    def _submit(self, connection: Connection, send: Send, entry: BatchEntry, now: float) -> None:
        request = send_request(self._config.group, send.queue, entry, send.sys_flag, send.code)
        if send.is_oneway:
            request.flag = ONEWAY
        connection.submit(request, functools.partial(self._answered, send), send.deadline - now)

    def _answered(self, send: Send, outcome: Command | Exception) -> None:
        if not isinstance(outcome, Command) or outcome.code not in STORED:
            self._retry(send, explain(send.address, outcome))
            return
        try:
            results = [] if send.is_oneway else send.results(outcome)
        except BrokerError as error:
            self._fail(send, error)
        else:
            self._succeed(send, results)

    def _retry(self, send: Send, error: ClientError) -> None:
        """Retry on another broker at once. When all have failed, back off if the error is transient, and else fail."""
        code = error.code if isinstance(error, BrokerError) else None
        is_transient = code is None or code in _TRANSIENT
        if not is_transient and code not in _PARTICULAR_TO_A_BROKER:
            if len(send.parts) > 1:
                self._send_singly(send)
            else:
                self._fail(send, error)
            return
        now, topic, broker = self._now(), self._topic(send.topic), send.queue.broker_name
        self._start_resolving(topic)
        if is_transient:
            is_silent = isinstance(error, RequestTimeoutError)
            self._avoided_until[broker] = now + (AVOID_SILENT_SECONDS if is_silent else AVOID_SECONDS)
        send.failed_at |= {broker}
        send.backoff = send.backoff or Backoff()
        earlier, send.last_error = send.last_error, error
        if isinstance(error, RequestTimeoutError):
            self._fail(send, RequestTimeoutError(f"{error}. Before that, {earlier}") if earlier else error)
        elif send.pick is None and any(queue.broker_name not in send.failed_at for queue in topic.rotation):
            self._resend(send, error)
        elif is_transient:
            send.failed_at = frozenset({broker})
            self._loop.schedule(min(send.backoff.next(), send.deadline - now), self._resend, send, error)
        else:
            self._fail(send, error)

    def _resend(self, send: Send, error: ClientError) -> None:
        now = self._now()
        if send.deadline - now < min(0.02, send.timeout / 2):
            self._fail(send, error)
        elif send.pick is None:
            self._dispatch(send, now)
        else:
            self._transmit(send, now)

    def _send_singly(self, merged: Send) -> None:
        """Send a refused batch's messages one by one, since the broker may have refused only its size."""
        topic, now = self._topic(merged.topic), self._now()
        for send in merged.parts:
            send.may_merge = False
        if merged.is_ordered:
            topic.ordered_sends[merged.queue].extendleft(reversed(merged.parts))
            self._send_next_ordered(topic, merged.queue)
        else:
            for send in merged.parts:
                self._dispatch(send, now)

    def _succeed(self, send: Send, results: list[SendResult]) -> None:
        if len(send.parts) > 1:
            for part, result in zip(send.parts, results, strict=True):
                part.succeed([result])
        else:
            (send.parts[0] if send.parts else send).succeed(results)
        self._release(send.parts or [send], succeeded=True)
        if send.parts and send.is_ordered:
            self._send_next_ordered(self._topics[send.topic], send.queue)

    def _fail(self, send: Send, error: BaseException) -> None:
        failed = list(send.parts or [send])
        if send.parts and send.is_ordered:
            # What waits behind a failed send fails with it, or a second try of the first would arrive after the rest.
            failed += self._topics[send.topic].ordered_sends.pop(send.queue)
            self._order_guard.record(send.queue, failed, error)
        for each in failed:
            self._report(each, error)
        self._release(failed, succeeded=False)

    def _report(self, send: Send, error: BaseException) -> None:
        if not send.is_watched:
            self._throttled_log.warn("A message could not be sent", error)
        send.fail(error)

    def _release(self, sends: Sequence[Send], succeeded: bool) -> None:
        self._unfinished.difference_update(sends)
        self.backlog.release(len(sends), sum([send.size for send in sends]), succeeded=succeeded)
        for flush in self._flushes[:]:
            flush[0].difference_update(sends)
            if not flush[0]:
                self._flushes.remove(flush)
                flush[1].callback(None)

    def _enqueue_ordered(self, topic: _Topic, send: Send) -> None:
        if send.queue in topic.ordered_sends:
            topic.ordered_sends[send.queue].append(send)
        else:
            topic.ordered_sends[send.queue] = deque([send])
            self._loop.execute(self._send_next_ordered, topic, send.queue, send.deadline)

    def _send_next_ordered(self, topic: _Topic, queue: MessageQueue, deadline: float | None = None) -> None:
        """Send a queue's next ordered messages. Their timeout starts now, unless a `deadline` is given."""
        if not topic.ordered_sends[queue]:
            del topic.ordered_sends[queue]
            return
        merged, now = merge(topic.ordered_sends[queue]), self._now()
        merged.deadline = deadline or now + merged.timeout
        self._transmit(merged, now)

    def _start_resolving(self, topic: _Topic) -> None:
        if not topic.is_resolving:
            topic.is_resolving = True
            self._tasks.spawn(self._resolve(topic))

    async def _resolve(self, topic: _Topic) -> None:
        """If the name servers fail, the last route stays in use."""
        backoff = Backoff(longest=0.5)
        while True:
            try:
                route = await self._instance.routes.for_sending(topic.name, _ROUTE_AGE_MAX if topic.rotation else 0)
            except ClientError as error:
                topic.route_error = error
                if not isinstance(error, NoRouteError) or error.cause is NoRouteCause.NO_TOPIC:
                    while topic.unrouted:
                        self._give_up_routing(topic, next(iter(topic.unrouted)))
                if topic.unrouted:
                    await sleep(self._loop, backoff.next())
                if topic.unrouted:
                    continue
                if not topic.rotation:
                    self._topics.pop(topic.name, None)
            else:
                self._adopt(topic, route)
            topic.is_resolving = False
            return

    def _adopt(self, topic: _Topic, route: Route) -> None:
        topic.route_error = None
        if route != topic.route:
            topic.route = route
            # Brokers alternate, so that a new topic's first messages create it on all of them.
            topic.rotation = sorted(route.writable, key=lambda queue: queue.queue_id)
            self._on_route()
        unrouted, topic.unrouted, now = topic.unrouted, {}, self._now()
        for send, timer in unrouted.items():
            timer.cancel()
            self._dispatch(send, now)

    def _give_up_routing(self, topic: _Topic, send: Send) -> None:
        silence = NoRouteError(topic.name, NoRouteCause.NO_NAME_SERVER, f"waited for {send.timeout:g} s")
        error, failed = topic.route_error or silence, [send]
        if send.is_ordered:  # Any of the others may be for the same queue.
            failed = [each for each in topic.unrouted if each.is_ordered]
            self._order_guard.record(topic.name, failed, error)
        for each in failed:
            topic.unrouted.pop(each).cancel()
            self._fail(each, error)
