"""The handler that joins one client's frames to the core. As STOMP demands, every ERROR frame ends the connection."""

from collections.abc import Mapping

from qmesh.net import HandlerContext, HeartbeatHandler
from qmesh.plugin import Broker, BrokerError, SessionHandler, __version__
from qmesh.protocols.stomp.server.consumer import StompConsumer
from qmesh.protocols.stomp.server.login import Peer, credentials_of, heartbeats_of, virtual_host_of
from qmesh.protocols.stomp.server.publisher import Publisher
from qmesh.protocols.stomp.server.queues import SharedQueues
from qmesh.protocols.stomp.server.subscriptions import Subscriptions
from qmesh.protocols.stomp.wire.frames import (
    CONNECT_COMMANDS,
    HEARTBEAT,
    Frame,
    FrameError,
    encode_frame,
    negotiate_version,
    quoted,
)


class StompConnection(SessionHandler):
    protocol = "STOMP"
    heartbeat = HEARTBEAT
    input_errors = (FrameError,)

    _publisher: Publisher
    _subscriptions: Subscriptions

    def __init__(self, broker: Broker, peer: Peer) -> None:
        super().__init__(broker)
        self._peer = peer
        self._version = "1.0"
        self._error_headers: Mapping[str, str] = {}

    async def message_received(self, frame: Frame) -> None:
        try:
            if frame.command in CONNECT_COMMANDS:
                await self._connect(frame)
            elif self.is_logged_in:
                if frame.command == "COMMIT":
                    await self._publisher.commit(frame)
                self._carry_out(frame)
            elif frame.command == "DISCONNECT":
                self.hang_up()
            else:
                raise FrameError(f"{frame.command} needs a login: send CONNECT first")
        except (BrokerError, FrameError) as error:
            receipt = frame.headers.get("receipt")
            raise FrameError(str(error), {} if receipt is None else {"receipt-id": receipt}) from None

    def stores_messages(self, frame: Frame) -> bool:
        return self.is_logged_in and self._publisher.stores_messages(frame)

    def may_overtake(self, frame: Frame) -> bool:
        return frame.command in ("ACK", "NACK") and "transaction" not in frame.headers

    def size_of(self, frame: Frame) -> int:
        return frame.head_bytes + len(frame.body)

    def refused(self, error: Exception) -> None:
        self._error_headers = error.headers if isinstance(error, FrameError) else {}
        self.evict(str(error))

    def send_error(self, reason: str) -> None:
        body = reason.encode(errors="replace")
        headers = {"message": reason, **self._error_headers, "content-type": "text/plain"}
        self.ctx.write(encode_frame("ERROR", headers | {"content-length": str(len(body))}, self._version, body))

    def handler_removed(self, ctx: HandlerContext) -> None:
        super().handler_removed(ctx)
        if self.is_logged_in:  # these refer back to us, and only a garbage collection frees such a cycle
            del self._publisher, self._subscriptions

    async def _connect(self, frame: Frame) -> None:
        if self.is_logged_in:
            raise FrameError("this connection has logged in already: send CONNECT only once")
        self._version = negotiate_version(frame.headers)
        self.protocol = f"{'Web STOMP' if self._peer.uses_websocket else 'STOMP'} {self._version}"
        broker_ms, client_ms = heartbeats_of(frame)
        virtual_host = virtual_host_of(frame, self.broker.virtual_hosts)
        await self.log_in(credentials_of(frame, self._peer), virtual_host, peer=self._peer.address)
        queues = SharedQueues(self.session)
        self._subscriptions = Subscriptions(self.session, self.ctx.channel, self._version, queues, self._cancelled)
        self._publisher = Publisher(self.session, queues, self._subscriptions)
        headers = {
            "version": self._version,
            "server": f"qmesh/{__version__}",
            "session": self._subscriptions.session_id,
            "heart-beat": f"{broker_ms},{client_ms}",
        }
        self.ctx.write(encode_frame("CONNECTED", headers, self._version))
        if broker_ms or client_ms:
            self.ctx.pipeline.add_before(self, HeartbeatHandler(HEARTBEAT, broker_ms / 1000, 2 * client_ms / 1000))

    def _carry_out(self, frame: Frame) -> None:
        consumer = None
        match frame.command:
            case "SEND":
                self._publisher.send(frame)
            case "ACK" | "NACK" if "transaction" in frame.headers:
                self._publisher.transaction_of(frame).work.on_commit(self._subscriptions.settlement(frame))
            case "ACK" | "NACK":
                self._subscriptions.settlement(frame)()
            case "SUBSCRIBE":
                consumer = self._subscriptions.subscribe(frame)
            case "UNSUBSCRIBE":
                self._subscriptions.unsubscribe(frame)
            case "BEGIN":
                self._publisher.begin(frame)
            case "ABORT":
                self._publisher.abort(frame)
        if (receipt := frame.headers.get("receipt")) is not None:
            self.reply_when_synced(encode_frame("RECEIPT", {"receipt-id": receipt}, self._version))
            if consumer is not None:  # simple clients take the next frame for the receipt
                consumer.is_paused = True
                self.session.when_synced(consumer.unpause)
        if frame.command == "DISCONNECT":
            self.hang_up()

    def _cancelled(self, consumer: StompConsumer, error: BrokerError) -> None:
        reason = f"the subscription {quoted(consumer.tag)} was cancelled: {error}"
        self.refused(FrameError(reason, {"subscription": consumer.tag}))
