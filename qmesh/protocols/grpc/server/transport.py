"""gRPC calls on one HTTP/2 connection. libnghttp2 keeps the protocol's state, and its limits on floods of frames.

Flow control bounds the input that a connection holds. Each call may send `WINDOW_BYTES` unasked, and larger requests
take turns for `LARGE_REQUEST_BYTES_MAX`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Final

import ngh2

from qmesh.net import (
    DuplexHandler,
    HandlerContext,
    IdleState,
    LoginLimitError,
    MemoryCharge,
    MemoryUse,
    ThrottledLogger,
    TimeSlice,
)
from qmesh.protocols.grpc.wire.codes import Code, Refusal
from qmesh.protocols.grpc.wire.framing import MessageReader, frame

CALLS_MAX: Final = 1024
HEADER_BYTES_MAX: Final = 8 * 1024
WINDOW_BYTES: Final = 32 * 1024
LARGE_REQUEST_BYTES_MAX: Final = 8 * 2**20
INPUT_BYTES_MAX: Final = CALLS_MAX * WINDOW_BYTES + 2 * LARGE_REQUEST_BYTES_MAX
"""No client that keeps to flow control gets this far."""
OUTPUT_ROOM_BYTES: Final = 2**20
"""Deliveries wait while this much output waits for the client's window."""

_CALL_BYTES: Final = 2048  # about what an open call costs, here and in libnghttp2
_WRITE_BYTES: Final = 256 * 1024
_CONFIGURATION: Final = ngh2.Configuration(
    auto_window_update=False,
    max_inbound_header_list_size=HEADER_BYTES_MAX,
    max_inbound_header_count=64,
    stream_reset_rate_limit=(2 * CALLS_MAX, 100),  # A client cancels all its calls when they time out together.
)
_SETTINGS: Final = {
    ngh2.Setting.MAX_CONCURRENT_STREAMS: CALLS_MAX,
    ngh2.Setting.INITIAL_WINDOW_SIZE: WINDOW_BYTES,
    ngh2.Setting.MAX_HEADER_LIST_SIZE: HEADER_BYTES_MAX,
}
_HEADERS: Final = ((b":status", b"200"), (b"content-type", b"application/grpc"))
_TRAILERS: Final = ((b"grpc-status", b"0"),)
_UNIMPLEMENTED: Final = (*_HEADERS, (b"grpc-status", b"12"), (b"grpc-message", b"qmesh does not serve this call"))


class Call:
    """One stream. Once it has ended, or the client has cancelled it, writing does nothing."""

    on_message: Callable[[Call, bytes], object]

    def __init__(self, transport: Transport, stream_id: int) -> None:
        self._transport = transport
        self._has_headers = False
        self.stream_id = stream_id
        self.is_open = True
        self.is_complete = False
        """Whether it has closed with its whole answer sent."""
        self.reader: MessageReader | None = None
        """None while input is dropped."""
        self.owed_bytes = 0
        """What has been read, and not yet given back to the client's window."""
        self.on_close: Callable[[], object] | None = None

    def read(self, bytes_max: int, on_message: Callable[[Call, bytes], object]) -> None:
        self.reader, self.on_message = MessageReader(bytes_max), on_message

    def stop_reading(self) -> None:
        self._transport.drop_input(self)

    def write(self, message: bytes) -> None:
        if not self.is_open:
            return
        http2 = self._transport.http2
        try:
            if not self._has_headers:
                self._has_headers = True
                http2.send_response(self.stream_id, _HEADERS)
            http2.send_data(self.stream_id, frame(message))
        except ngh2.NGH2Error:  # The event that says why is still to be handled.
            pass
        self._transport.flush_soon()

    def end(self, message: bytes | None = None) -> None:
        """Finish with gRPC's status OK, after a last message."""
        if message is not None:
            self.write(message)
        if self.is_open:
            self.is_open = False
            try:
                if not self._has_headers:
                    self._transport.http2.send_response(self.stream_id, _HEADERS)
                self._transport.http2.send_trailers(self.stream_id, _TRAILERS)
            except ngh2.NGH2Error:
                pass
            self._transport.flush_soon()
        if self.reader is not None:
            self.stop_reading()

    def end_unimplemented(self) -> None:
        self.is_open = False
        with suppress(ngh2.NGH2Error):
            self._transport.http2.send_response(self.stream_id, _UNIMPLEMENTED, end_stream=True)


class Transport(DuplexHandler, ABC):
    """The last handler of a connection. Whatever is written in one turn of its loop leaves in one write."""

    sharable = False
    ctx: HandlerContext

    def __init__(self, when_rested: Callable[[Callable[[], object]], object], warn: ThrottledLogger) -> None:
        self.warn = warn
        self.http2 = ngh2.Connection(ngh2.Role.SERVER, _CONFIGURATION)
        self.http2.initiate_connection(_SETTINGS)
        self.http2.set_local_window_size(4 * INPUT_BYTES_MAX)  # The calls' own windows are the limit.
        self.is_closed = False
        self.waiting_for_room: dict[Callable[[], object], None] = {}
        """Each is called once, when `has_room` is true again."""
        self._when_rested = when_rested
        self._events: deque[Any] = deque()
        self._calls: dict[int, Call] = {}
        self._admitted: dict[Call, int] = {}  # large requests that are being read, with their sizes
        self._waiting: dict[Call, None] = {}  # those that wait for their turn
        self._input_bytes = 0
        self._is_flush_due = self._is_paused = self._has_input = False

    @abstractmethod
    def call_started(self, call: Call, headers: dict[bytes, bytes]) -> None:
        """Have the call `read`, or end it."""

    @abstractmethod
    def input_ended(self, call: Call) -> None:
        """The client has ended its side of a call that is still reading."""

    @abstractmethod
    def refuse(self, call: Call, error: Exception) -> None: ...

    @abstractmethod
    def closed(self) -> None: ...

    @property
    def has_room(self) -> bool:
        """Whether the client takes what it is sent, so that more messages may be loaded for it."""
        return not self.is_closed and self.ctx.channel.is_writable and self.unsent_bytes < OUTPUT_ROOM_BYTES

    @property
    def unsent_bytes(self) -> int:
        return self.http2.queued_body_size()

    def pause(self) -> None:
        """Handle no more input until `resume`."""
        self._is_paused = True
        self.ctx.channel.inbox.pause(self)

    def resume(self) -> None:
        if self._is_paused and not self.is_closed:
            self._is_paused = False
            self._time_slice.defer(self._work)
            self.ctx.channel.inbox.resume(self)

    def dismiss(self, reason: str, error_code: int = ngh2.ErrorCode.ENHANCE_YOUR_CALM) -> None:
        """Tell the client and the log the reason, and close the connection."""
        if not self.is_closed:
            line = "Closing the gRPC connection with {peer}: {reason!r}"
            self.warn(line, peer=self.ctx.channel.remote_address, reason=reason)
            self._hang_up(reason, error_code)

    def flush_soon(self) -> None:
        if not self._is_flush_due:
            self._is_flush_due = self.ctx.loop.try_execute(self._flush)

    def drop_input(self, call: Call) -> None:
        if call.reader is not None:
            self._input_bytes -= call.reader.held_bytes
            call.reader = None
            if call.owed_bytes or self._admitted:
                self._end_turn(call)

    # The pipeline's events

    def handler_added(self, ctx: HandlerContext) -> None:
        self.ctx = ctx
        self._time_slice = TimeSlice(ctx.channel, ctx.loop, self._when_rested)
        self._input = MemoryCharge(ctx.channel.memory, MemoryUse.UNFINISHED)
        self._open_calls = MemoryCharge(ctx.channel.memory, MemoryUse.HELD)
        self._output = MemoryCharge(ctx.channel.memory, MemoryUse.OUTPUT)

    def channel_read(self, ctx: HandlerContext, data: bytes) -> None:
        if self.is_closed:
            return
        self._has_input = True
        try:
            self.http2.receive_data(data)
        except ngh2.NGH2Error as error:
            self.dismiss(f"HTTP/2 failed: {error}")
            return
        self._events += self.http2.events()
        self._time_slice.run(self._work)

    def channel_writability_changed(self, ctx: HandlerContext) -> None:
        ctx.channel.auto_read = ctx.channel.is_writable
        self.flush_soon()

    def user_event_triggered(self, ctx: HandlerContext, event: Any) -> None:
        if event is IdleState.ALL_IDLE:
            self._hang_up("the connection was idle")

    def exception_caught(self, ctx: HandlerContext, error: Exception) -> None:
        if isinstance(error, LoginLimitError):
            self.dismiss(str(error))
        elif not isinstance(error, ConnectionError):  # SDKs end their connections with a reset.
            ctx.fire_exception_caught(error)

    def close(self, ctx: HandlerContext) -> None:
        self._hang_up("the broker is closing the connection")

    def handler_removed(self, ctx: HandlerContext) -> None:
        self._release()

    # Input

    def _work(self) -> None:
        events, calls = self._events, self._calls
        while events and not self._is_paused:
            event = events.popleft()
            kind = type(event)
            if kind is ngh2.DataReceived:
                self._receive(event.stream_id, event.data, event.end_stream)
            elif kind is ngh2.RequestReceived:
                call = calls[event.stream_id] = Call(self, event.stream_id)
                self.call_started(call, dict(event.headers))
                if event.end_stream:
                    self._receive(event.stream_id, b"", True)
            elif kind is ngh2.StreamClosed or kind is ngh2.StreamReset:
                if closed := calls.pop(event.stream_id, None):
                    closed.is_complete = kind is ngh2.StreamClosed and not event.error_code
                    self._close_call(closed)
                    if not closed.is_complete:  # Its unsent output is gone, which may have made room.
                        self.flush_soon()
            elif kind is ngh2.TrailersReceived:
                self._receive(event.stream_id, b"", True)
            elif kind is ngh2.ConnectionClosed:
                self._end_connection(event)
            if events and self._time_slice.is_over():
                self._time_slice.defer(self._work)
                break
        if self._input_bytes > INPUT_BYTES_MAX:
            self.dismiss(f"its unfinished requests hold over {INPUT_BYTES_MAX} bytes")
        self._input.set(self._input_bytes)
        self._open_calls.set(len(calls) * _CALL_BYTES)
        if not self.is_closed and self.http2.want_write:
            self.flush_soon()

    def _receive(self, stream_id: int, data: bytes, is_last: bool) -> None:
        call = self._calls.get(stream_id)
        if call is None or (reader := call.reader) is None:
            self._acknowledge(len(data), stream_id)
            return
        call.owed_bytes += len(data)
        held_bytes, messages = reader.held_bytes, []
        try:
            try:
                messages = reader.feed(data)
            finally:
                self._input_bytes += reader.held_bytes - held_bytes
            for message in messages:
                if call.reader is not None:
                    call.on_message(call, message)
            if is_last and call.reader is not None:
                if reader.held_bytes:
                    raise Refusal(Code.BAD_REQUEST, "the request ends in the middle of a message")
                self.input_ended(call)
        except Refusal as refusal:
            self.refuse(call, refusal)
        if call.reader is not None:
            if messages:
                self._end_turn(call)
            self._open_window(call, reader.needed_bytes)

    def _open_window(self, call: Call, needed_bytes: int) -> None:
        """A window is topped up when half of it is used, so only the other half is certain."""
        if needed_bytes <= WINDOW_BYTES // 2 or call in self._admitted:
            self._repay(call)
        else:
            self._waiting[call] = None
            self._admit()

    def _admit(self) -> None:
        while self._waiting:
            call = next(iter(self._waiting))
            assert call.reader is not None
            size = call.reader.needed_bytes
            if self._admitted and sum(self._admitted.values()) + size > LARGE_REQUEST_BYTES_MAX:
                return
            del self._waiting[call]
            self._admitted[call] = size
            self._repay(call)
            with suppress(ngh2.NGH2Error):
                self.http2.set_local_window_size(max(size, WINDOW_BYTES), stream_id=call.stream_id)

    def _end_turn(self, call: Call) -> None:
        self._repay(call)
        self._waiting.pop(call, None)
        if self._admitted.pop(call, None):
            self._admit()

    def _repay(self, call: Call) -> None:
        self._acknowledge(call.owed_bytes, call.stream_id)
        call.owed_bytes = 0

    def _acknowledge(self, size: int, stream_id: int) -> None:
        if not self.is_closed:
            self.http2.acknowledge_received_data(size, stream_id)

    def _close_call(self, call: Call) -> None:
        call.is_open = False
        self.drop_input(call)
        if call.on_close is not None:
            on_close, call.on_close = call.on_close, None
            on_close()

    # Output, and the end

    def _flush(self) -> None:
        self._is_flush_due = False
        if self.is_closed or not self._has_input:  # Until the client has spoken, it may yet begin with TLS.
            return
        http2, channel = self.http2, self.ctx.channel
        if channel.is_writable and (data := http2.data_to_send(_WRITE_BYTES)):
            self.ctx.write_and_flush(data)
            if len(data) == _WRITE_BYTES:
                self.flush_soon()
        if self.is_closed:
            return
        self._output.set(self.unsent_bytes)
        if self.waiting_for_room and self.has_room:
            waiters, self.waiting_for_room = self.waiting_for_room, {}
            for waiter in waiters:
                waiter()
        if events := http2.events():
            self._events += events
            self._time_slice.run(self._work)

    def _end_connection(self, event: ngh2.ConnectionClosed) -> None:
        if event.error_code:
            self.dismiss(f"HTTP/2 ended with error {event.error_code}: {event.debug_data[:300]!r}")
        else:
            self._hang_up("")

    def _hang_up(self, reason: str, error_code: int = ngh2.ErrorCode.NO_ERROR) -> None:
        if self._has_input and not self.is_closed:
            with suppress(ngh2.NGH2Error):
                self.ctx.write(self.http2.data_to_send(_WRITE_BYTES))
                self.http2.send_goaway(error_code, debug_data=reason.encode()[:1000])
                self.ctx.write(self.http2.data_to_send(_WRITE_BYTES))
        self._release()
        self.ctx.close()

    def _release(self) -> None:
        if self.is_closed:
            return
        self.is_closed = True
        self._events.clear()
        self._waiting.clear()
        self.waiting_for_room.clear()
        while self._calls:
            self._close_call(self._calls.popitem()[1])
        self.closed()
