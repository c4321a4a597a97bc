"""A session's outgoing transfers, within the window of frames that the client has opened (2.5.6)."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING, cast

from qmesh.protocols.amqp10.wire.frames import TransferEncoder
from qmesh.protocols.amqp10.wire.performatives import SERIAL_MASK, serial_distance

if TYPE_CHECKING:
    from qmesh.protocols.amqp10.server.connection import Connection

WITHHELD_BYTES_MAX = 16 * 2**20
"""No delivery begins on a connection while more than this waits for windows to open."""


class OutgoingWindow:
    """A delivery may begin while `window` is positive. If that shuts before its last frame, the rest is withheld."""

    def __init__(self, connection: Connection, window: int) -> None:
        self._connection = connection
        self._write = connection.flow.write
        self.window = window
        self.next_frame_id = self.next_delivery_id = 0
        self.withheld_for: TransferEncoder | None = None
        self._withheld: Iterator[bytes] = iter(())
        self._withheld_count = self._withheld_bytes = 0
        self._payload: bytes | None = None  # what the withheld frames are cut from

    def send(self, encoder: TransferEncoder, message: bytes | memoryview) -> None:
        """The payload under a view may be shared with other connections."""
        delivery_id = self.next_delivery_id
        self.next_delivery_id = (delivery_id + 1) & SERIAL_MASK
        if len(message) <= encoder.room:
            self.window -= 1
            self.next_frame_id += 1
            self._write(encoder.frame(delivery_id, message))
        else:
            self.withheld_for, self._withheld = encoder, encoder.frames(delivery_id, message)
            self._withheld_count, self._withheld_bytes = -(-len(message) // encoder.room), len(message)
            self._connection.withheld_bytes += len(message)
            self._payload = cast(bytes, message.obj) if isinstance(message, memoryview) else message
            self._connection.flow.link.memory.hold(self._payload)
            self.send_withheld()

    def set_window(self, next_incoming_id: int, incoming_window: int) -> None:
        self.window = incoming_window - serial_distance(next_incoming_id, self.next_frame_id)

    def send_withheld(self) -> None:
        if (count := min(self._withheld_count, self.window)) > 0:
            assert self.withheld_for is not None and self._payload is not None
            self._withheld_count -= count
            self.window -= count
            self.next_frame_id += count
            self._connection.flow.stream(islice(self._withheld, count), self._payload, count * self.withheld_for.room)
        if not self._withheld_count:
            self.drop_withheld()

    def drop_withheld(self) -> None:
        connection = self._connection
        if connection.withheld_bytes > WITHHELD_BYTES_MAX >= connection.withheld_bytes - self._withheld_bytes:
            connection.broker.loop.execute(connection.resume)
        connection.withheld_bytes -= self._withheld_bytes
        if self._payload is not None:
            connection.flow.link.memory.release(self._payload)
        self.withheld_for, self._withheld, self._payload = None, iter(()), None
        self._withheld_count = self._withheld_bytes = 0

    def close(self) -> None:
        self.drop_withheld()
        self.window = 0
