"""Long polls, for simple and push consumers alike."""

from collections import deque
from functools import partial
from typing import Final

from twisted.internet.defer import CancelledError, Deferred
from twisted.python.failure import Failure

from qmesh.broker import BrokerError, PreconditionFailedError
from qmesh.broker.groups.pops import WAIT_MS_MAX
from qmesh.broker.groups.receipts import Popped, check_invisibility
from qmesh.broker.runtime.scheduler import DelayedCall
from qmesh.net import MemoryCharge, MemoryUse
from qmesh.net.fairness import SLICE_SECONDS
from qmesh.protocols.grpc.server.client import Client, subscription_of
from qmesh.protocols.grpc.server.messages import write_message
from qmesh.protocols.grpc.server.methods import OK_RESPONSE, Method, fail, group_name, refuse, topic_name
from qmesh.protocols.grpc.server.renewals import INVISIBLE_MS, Held
from qmesh.protocols.grpc.server.transport import Call
from qmesh.protocols.grpc.wire.codes import Code, Refusal
from qmesh.protocols.grpc.wire.schema import CLASSES, Proto, from_ms, to_ms

_UNSAID_WAIT_MS: Final = 2000  # For old SDKs, which only set a deadline, of three seconds more than they mean to wait.
_Response: Final = CLASSES["ReceiveMessageResponse"]
_NO_MESSAGE: Final = _Response(status={"code": Code.MESSAGE_NOT_FOUND, "message": "no new message"}).SerializeToString()


def invisible_ms_of(request: Proto, minimum: int) -> int:
    try:
        check_invisibility(invisible_ms := to_ms(request.invisible_duration), minimum)
    except PreconditionFailedError as error:
        raise Refusal(Code.ILLEGAL_INVISIBLE_TIME, str(error)) from None
    return invisible_ms


class Poll:
    """One `ReceiveMessage`. Its answer is a stream: the status, the messages and the time."""

    def __init__(self, client: Client, call: Call, request: Proto) -> None:
        self._client = client
        self._call = call
        self._group, self._topic = group_name(request.group), topic_name(request.message_queue.topic)
        self._count_max, self._is_renewed = request.batch_size, request.auto_renew
        self._invisible_ms = INVISIBLE_MS if self._is_renewed else invisible_ms_of(request, 1)
        has_wait = request.HasField("long_polling_timeout")
        wait_ms = min(max(to_ms(request.long_polling_timeout), 0), WAIT_MS_MAX) if has_wait else _UNSAID_WAIT_MS
        self._scheduler = client.session.broker.scheduler
        self._deadline_ms = self._scheduler.monotonic_ms() + wait_ms
        self._timer: DelayedCall | None = None
        self._filter = client.subscribe(self._group, self._topic, subscription_of(request.filter_expression))
        self._attempt = hash(request.attempt_id) if request.attempt_id else None
        self._popping: Deferred[list[Popped]] | None = None
        self._unwritten: deque[Popped] = deque()
        self._charge = MemoryCharge(client.transport.ctx.channel.memory, MemoryUse.OUTPUT)
        self._held: list[Held] = []
        if self._is_renewed:
            self._check_renewals()
        call.on_close = self._closed
        self._pop()

    def _check_renewals(self) -> None:
        """A push consumer repeats an attempt's id if the answer never reached it. Nobody is working on that answer."""
        client = self._client
        attempt, held = client.last_polls.pop((self._group, self._topic), (None, []))
        if attempt is not None and attempt == self._attempt:
            client.renewals.release(held)
        if client.renewals.is_full:
            raise Refusal(Code.TOO_MANY_REQUESTS, "this consumer holds too many messages: acknowledge some first")

    def _pop(self) -> None:
        client, wait_ms = self._client, max(self._deadline_ms - self._scheduler.monotonic_ms(), 0)
        if self._timer is not None:
            self._timer.cancel()
        if not self._call.is_open:
            return
        if not client.transport.has_room:
            client.transport.waiting_for_room[self._pop] = None
            self._timer = self._scheduler.call_background(wait_ms, partial(self._call.end, _NO_MESSAGE))
            return
        try:
            self._popping = client.topics.pops.pop(
                client, self._group, self._topic, count_max=self._count_max, invisible_ms=self._invisible_ms,
                wait_ms=wait_ms, wanted=self._filter, by_message_group=True,
            )  # fmt: skip
        except BrokerError as error:
            refuse(self._call, error)
        else:
            self._popping.addCallbacks(self._answer, self._cancelled).addErrback(fail, self._call)

    def _cancelled(self, failure: Failure) -> None:
        failure.trap(CancelledError)
        self._call.end(_NO_MESSAGE)

    def _answer(self, popped: list[Popped]) -> None:
        if not popped:
            self._call.end(_NO_MESSAGE)
            return
        attempts = {Held(self._group, each.topic, each.handle): each.attempt for each in popped}
        self._held = list(attempts)
        if self._is_renewed:
            self._client.renewals.add(attempts)
            self._client.last_polls[self._group, self._topic] = self._attempt, self._held
        self._unwritten += popped
        self._call.write(OK_RESPONSE)
        self._write()

    def _write(self) -> None:
        """Compressed bodies may turn out large, so this goes only as fast as the client reads, and in slices."""
        call, transport, broker = self._call, self._client.transport, self._client.session.broker
        clock = broker.loop.fair_queue.clock
        deadline = clock() + SLICE_SECONDS
        while self._unwritten and call.is_open:
            if not transport.has_room:
                self._charge.set(sum([len(each.message.payload) for each in self._unwritten]))
                transport.waiting_for_room[self._write] = None
                return
            if clock() > deadline:
                broker.loop.execute(self._write)
                return
            call.write(_encode(self._unwritten.popleft()))
        self._charge.set(0)
        call.end(_Response(delivery_timestamp=from_ms(self._scheduler.now_ms())).SerializeToString())

    def _closed(self) -> None:
        self._charge.set(0)
        for waiter in (self._pop, self._write):
            self._client.transport.waiting_for_room.pop(waiter, None)
        for pending in (self._timer, self._popping):
            if pending is not None:
                pending.cancel()
        if not self._call.is_complete:  # The SDKs drop an answer whose end is missing.
            self._client.renewals.release(self._held)


def _encode(popped: Popped) -> bytes:
    response, handle = _Response(), popped.handle
    write_message(response.message, popped.message, popped.topic, handle.queue_id, handle.offset)
    system = response.message.system_properties
    system.receipt_handle, system.delivery_attempt = str(handle), popped.attempt
    encoded: bytes = response.SerializeToString()
    return encoded


METHODS: Final = {"ReceiveMessage": Method(CLASSES["ReceiveMessageRequest"], Poll)}
