"""One subscription: the core's deliveries, as MESSAGE frames."""

from collections.abc import Callable

from qmesh.net import Channel
from qmesh.plugin import BrokerError, Consumer, NeutralMessage
from qmesh.protocols.stomp.server.headers import headers_of
from qmesh.protocols.stomp.wire.frames import END, FrameError, encode_head, quoted

ACK_MODES = ("auto", "client", "client-individual")


class StompConsumer(Consumer):
    """Its `tag` is the subscription's id. Each message's id is `id_prefix` followed by its delivery tag."""

    def __init__(
        self,
        link: Channel,
        version: str,
        tag: str,
        id_prefix: str,
        on_stop: Callable[["StompConsumer", BrokerError], object],
        ack_mode: str = "auto",
        prefetch: int = 0,
    ) -> None:
        if ack_mode not in ACK_MODES:
            raise FrameError(f"the header 'ack' is {quoted(ack_mode)}: write {' or '.join(ACK_MODES)}")
        super().__init__(link, tag, auto_ack=ack_mode == "auto", prefetch=prefetch)
        self.is_cumulative = ack_mode == "client"
        """Whether an ACK or a NACK also settles the subscription's earlier messages."""
        self.is_topic_subscription = False
        self.is_paused = False
        self._version = version
        self._id_prefix = id_prefix
        self._on_stop = on_stop

    def unpause(self) -> None:
        self.is_paused = False
        self.resume()

    def can_take(self) -> bool:
        return not self.is_paused and super().can_take()

    def send(self, delivery_tag: int, message: NeutralMessage, redelivered: bool) -> None:
        message_id = f"{self._id_prefix}{delivery_tag}"
        headers = {"subscription": self.tag, "message-id": message_id, "redelivered": str(redelivered).lower()}
        if self._version == "1.2" and not self.auto_ack:
            headers["ack"] = message_id
        self.write_message(encode_head("MESSAGE", headers | headers_of(message), self._version), message, END)

    def stopped(self, error: BrokerError) -> None:
        self._on_stop(self, error)
