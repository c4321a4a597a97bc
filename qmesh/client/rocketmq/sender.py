"""Takes a producer's sends to their queues, and retries them until their time is up. Lives on the loop.

A send has no timer of its own unless it must wait for a route or for a retry. Small sends that have gathered for the
same queue travel as one batch, in a carrier. Nothing ever waits for company.

An Apache broker stores the requests of one connection on several threads, and a retry can be overtaken anywhere. So
ordered sends wait in a lane for each queue, and a lane has one carrier under way.
"""

import functools
import random
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence

from qmesh.client.backlog import Backlog
from qmesh.client.errors import (
    BrokerError,
    ClientError,
    ConfigurationError,
    NoRouteCause,
    NoRouteError,
    RequestTimeoutError,
    UnreachableError,
)
from qmesh.client.rocketmq.connections import explain
from qmesh.client.rocketmq.gaps import Gaps, Place
from qmesh.client.rocketmq.instance import ClientInstance
from qmesh.client.rocketmq.message import SendResult
from qmesh.client.rocketmq.routes import Route
from qmesh.client.rocketmq.sends import STORED, Send, board, send_request
from qmesh.client.tasks import Backoff, Complaints, Tasks, sleep
from qmesh.net import ChannelFuture, ScheduledTask
from qmesh.protocols.rocketmq.wire.bodies import MessageQueue
from qmesh.protocols.rocketmq.wire.codes import Response
from qmesh.protocols.rocketmq.wire.frames import ONEWAY, Command

AVOID_SECONDS = 5.0
"""How long new sends keep away from a broker that failed, if there is another."""

AVOID_SILENT_SECONDS = 30.0
"""Longer for one that timed out, since each try there costs a send."""

_ROUTE_AGE_MAX = 0.2
_PASSING = {Response.SYSTEM_BUSY, Response.SERVICE_NOT_AVAILABLE, Response.FLOW_CONTROL, Response.GO_AWAY}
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
        self.lanes: dict[MessageQueue, deque[Send]] = {}
        self.unrouted: dict[Send, ScheduledTask] = {}
        self.is_resolving = False
        self.route_error: ClientError | None = None


class Sender:
    def __init__(
        self,
        instance: ClientInstance,
        tasks: Tasks,
        group: str,
        on_route: Callable[[], None],
        count_max: int,
        bytes_max: int,
        order_queues: Mapping[str, tuple[MessageQueue, ...]],
    ) -> None:
        self.backlog: Backlog[Send] = Backlog(instance.loop, self._accept, count_max, bytes_max)
        self._instance = instance
        self._loop = instance.loop
        self._now = instance.loop.clock.seconds
        self._tasks = tasks
        self._group = group
        self._on_route = on_route
        self._order_queues = order_queues
        self._gaps = Gaps()
        self._topics: dict[str, _Topic] = {}
        self._avoided_until: dict[str, float] = {}
        self._unfinished: set[Send] = set()
        self._flushes: list[tuple[set[Send], ChannelFuture[None]]] = []
        self._complaints = Complaints(instance.loop)

    @property
    def brokers(self) -> set[str]:
        return {broker for topic in self._topics.values() for broker in topic.route.brokers}

    def flush(self, flushed: ChannelFuture[None]) -> None:
        """Complete the future once every send accepted so far has succeeded or failed."""
        if self._unfinished:
            self._flushes.append((set(self._unfinished), flushed))
        else:
            flushed.set_result(None)

    def resume_order(self, resumed: ChannelFuture[None]) -> None:
        """Only after a flush, or a send that was made before could slip through."""
        flushed: ChannelFuture[None] = ChannelFuture(self._loop)
        flushed.add_done_callback(lambda _: resumed.complete_with(self._gaps.clear))
        self.flush(flushed)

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
            self._topics[name] = _Topic(name, self._order_queues.get(name, ()))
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
                self._transmit(board(waiting) if len(waiting) > 1 else waiting.pop(), now)

    def _dispatch(self, send: Send, now: float) -> None:
        if send.is_ordered and self._refuse_after_gap(send, send.topic):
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
                elif not self._refuse_after_gap(send, send.queue):
                    self._enter_lane(topic, send)

    def _refuse_after_gap(self, send: Send, place: Place) -> bool:
        if (refusal := self._gaps.refusal(place)) is not None:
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
        request = send_request(self._group, send.queue, send.entry, send.sys_flag, send.code)
        if send.is_oneway:
            request.flag = ONEWAY
        connection = self._instance.connections.to(address)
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
        """Go to another broker at once. When all have failed, pause, unless waiting can't help."""
        code = error.code if isinstance(error, BrokerError) else None
        may_pass = code is None or code in _PASSING
        if not may_pass and code not in _PARTICULAR_TO_A_BROKER:
            if len(send.passengers) > 1:
                self._send_singly(send)
            else:
                self._fail(send, error)
            return
        now, topic, broker = self._now(), self._topic(send.topic), send.queue.broker_name
        self._start_resolving(topic)
        if may_pass:
            is_silent = isinstance(error, RequestTimeoutError)
            self._avoided_until[broker] = now + (AVOID_SILENT_SECONDS if is_silent else AVOID_SECONDS)
        send.failed_at |= {broker}
        send.backoff = send.backoff or Backoff()
        earlier, send.last_error = send.last_error, error
        if isinstance(error, RequestTimeoutError):
            self._fail(send, RequestTimeoutError(f"{error}. Before that, {earlier}") if earlier else error)
        elif send.pick is None and any(queue.broker_name not in send.failed_at for queue in topic.rotation):
            self._resend(send, error)
        elif may_pass:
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

    def _send_singly(self, carrier: Send) -> None:
        """A broker that refuses a batch, for its size perhaps, may take its messages."""
        topic, now = self._topic(carrier.topic), self._now()
        for send in carrier.passengers:
            send.may_merge = False
        if carrier.is_ordered:
            topic.lanes[carrier.queue].extendleft(reversed(carrier.passengers))
            self._advance_lane(topic, carrier.queue)
        else:
            for send in carrier.passengers:
                self._dispatch(send, now)

    def _succeed(self, send: Send, results: list[SendResult]) -> None:
        if len(send.passengers) > 1:
            for passenger, result in zip(send.passengers, results, strict=True):
                passenger.succeed([result])
        else:
            (send.passengers[0] if send.passengers else send).succeed(results)
        self._retire(send.passengers or [send])
        if send.passengers and send.is_ordered:
            self._advance_lane(self._topics[send.topic], send.queue)

    def _fail(self, send: Send, error: BaseException) -> None:
        failed = list(send.passengers or [send])
        if send.passengers and send.is_ordered:
            # What waits behind a failed send fails with it, or a second try of the first would arrive after the rest.
            failed += self._topics[send.topic].lanes.pop(send.queue)
            self._gaps.note(send.queue, failed, error)
        for each in failed:
            if not each.is_watched:
                self._complaints.warn("A message could not be sent", error)
            each.fail(error)
        self._retire(failed)

    def _retire(self, sends: Sequence[Send]) -> None:
        self._unfinished.difference_update(sends)
        self.backlog.release(len(sends), sum([send.size for send in sends]))
        for flush in self._flushes[:]:
            flush[0].difference_update(sends)
            if not flush[0]:
                self._flushes.remove(flush)
                flush[1].set_result(None)

    def _enter_lane(self, topic: _Topic, send: Send) -> None:
        if send.queue in topic.lanes:
            topic.lanes[send.queue].append(send)
        else:
            topic.lanes[send.queue] = deque([send])
            self._loop.execute(self._advance_lane, topic, send.queue, send.deadline)

    def _advance_lane(self, topic: _Topic, queue: MessageQueue, deadline: float | None = None) -> None:
        """A send's time starts when it reaches the head of its lane."""
        if not topic.lanes[queue]:
            del topic.lanes[queue]
            return
        carrier, now = board(topic.lanes[queue]), self._now()
        carrier.deadline = deadline or now + carrier.timeout
        self._transmit(carrier, now)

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
            self._gaps.note(topic.name, failed, error)
        for each in failed:
            topic.unrouted.pop(each).cancel()
            self._fail(each, error)
