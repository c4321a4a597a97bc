"""The load of `amqp_load`, on AMQP 1.0: durable transfers, each accepted, and each settled by its own disposition."""

import os
import socket
import sys
import time

from benchmarks import amqp_load
from qmesh.protocols.amqp10.wire import performatives as p
from qmesh.protocols.amqp10.wire.decoder import Acceptances, Frame, Transfers, decode
from qmesh.protocols.amqp10.wire.frames import AMQP_HEADER, FRAME_BYTES_MAX, TransferEncoder, encode_frame
from qmesh.protocols.amqp10.wire.sections import APPLICATION_PROPERTIES, DATA, Header, Properties, encode_section
from tests.support.processes import LOOPBACK

WINDOW = 2**30
MARK = b"MARK"
AROUND_ACCEPTED_ID = encode_frame(0, p.Disposition(p.RECEIVER, int.from_bytes(MARK), None, True, p.Accepted())).split(
    MARK
)


class Connection(amqp_load.Connection):
    """An open connection with a session on channel 0."""

    def __init__(self, port):
        self.socket = socket.create_connection((LOOPBACK, port), amqp_load.STALL_SECONDS)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.unparsed, self.unsent = b"", bytearray(AMQP_HEADER + encode_frame(0, p.Open("load")))
        self.call(p.Begin(next_outgoing_id=0, incoming_window=WINDOW, outgoing_window=WINDOW))

    def call(self, performative):
        """Send a performative, and wait for one of the same kind."""
        self.socket.settimeout(amqp_load.STALL_SECONDS)
        self.socket.sendall(self.unsent + encode_frame(0, performative))
        self.unsent.clear()
        while type(performative) not in self.read():
            pass
        self.socket.setblocking(False)

    def read(self):
        self.receive()
        commands, kinds = [], set()
        self.unparsed = self.unparsed[decode(self.unparsed, 0, commands)[0] :]
        for command in commands:
            match command:
                case Transfers() | Acceptances() | Frame(_, p.Transfer() | p.Flow()):
                    self.take(command)
                case Frame(_, performative):
                    if isinstance(performative, p.Disposition) or getattr(performative, "error", None):
                        sys.exit(f"the broker refused: {performative}")
                    kinds.add(type(performative))
        return kinds

    def close(self):
        self.call(p.Close())
        self.socket.close()


class Publisher(Connection):
    def __init__(self, port, queue, size, headers):
        super().__init__(port)
        self.filler, self.sent, self.allowed = os.urandom(size - 8), 0, 0
        self.unconfirmed, self.latencies = {}, []
        self.encoder = TransferEncoder(0, 0, False, FRAME_BYTES_MAX)
        self.call(p.Attach("publisher", 0, p.SENDER, target=p.Target(queue), initial_delivery_count=0))
        table = encode_section(APPLICATION_PROPERTIES, amqp_load.task_headers()) if headers else b""
        start = Header(durable=True).encode() + Properties(amqp_load.VARYING).encode() + table
        self.around_id = (start + encode_section(DATA, bytes(size))[:-size]).split(amqp_load.VARYING.encode())

    def send(self, count):
        now, last = time.perf_counter(), min(self.sent + count, self.allowed)
        for delivery_id in range(self.sent, last):
            message = (b"%016x" % delivery_id).join(self.around_id) + (delivery_id + 1).to_bytes(8) + self.filler
            self.unsent += b"".join(self.encoder.frames(delivery_id, message))
            self.unconfirmed[delivery_id] = now
        self.sent = last
        if not self.unconfirmed:  # out of credit, and `pump` waits only for outcomes
            self.socket.settimeout(amqp_load.STALL_SECONDS)
            self.read()
            self.socket.setblocking(False)
            self.send(count)

    def take(self, command):
        if isinstance(command, Frame):
            if command.performative.handle is not None:
                self.allowed = command.performative.delivery_count + command.performative.link_credit
            return
        now = time.perf_counter()
        for first, last in command.ranges:
            self.latencies += [now - self.unconfirmed.pop(each) for each in range(first, last + 1)]


class Consumer(Connection):
    received = frames = 0
    start = b""

    def subscribe(self, queue, prefetch, filler):
        self.filler, self.prefetch = filler, prefetch
        self.call(p.Attach("consumer", 0, p.RECEIVER, source=p.Source(queue)))
        self.grant()

    def grant(self):
        window = {"next_incoming_id": self.frames, "incoming_window": WINDOW, "outgoing_window": WINDOW}
        flow = p.Flow(**window, next_outgoing_id=0, handle=0, delivery_count=self.received, link_credit=self.prefetch)
        self.unsent += encode_frame(0, flow)

    def take(self, command):
        if isinstance(command, Frame):
            self.frames += 1
            self.start += command.payload
            return
        for delivery_id, _, message in command.transfers:
            self.received += 1
            if not (self.start + message).endswith(self.received.to_bytes(8) + self.filler):
                sys.exit(f"message {self.received} is missing, repeated, out of order or damaged")
            self.start = b""
            self.unsent += delivery_id.to_bytes(4).join(AROUND_ACCEPTED_ID)
        self.frames += len(command.transfers)
        self.grant()

    def finish(self):
        self.call(p.Detach(0, closed=True))
