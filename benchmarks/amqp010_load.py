"""The load of `amqp_load`, on AMQP 0-10: persistent transfers, each completed, and each accepted by its own command."""

import os
import socket
import sys
import time
import uuid

from benchmarks import amqp_load
from qmesh.protocols.amqp.versions import HEADER_BYTES, HEADERS
from qmesh.protocols.amqp010.wire import methods as m
from qmesh.protocols.amqp010.wire.decoder import Call, Decoder, Limits, Transfers
from qmesh.protocols.amqp010.wire.frames import TransferEncoder, frame
from qmesh.protocols.amqp010.wire.properties import (
    PERSISTENT,
    DeliveryProperties,
    Header,
    MessageProperties,
    encode_header,
)
from qmesh.protocols.amqp010.wire.values import encode_map
from tests.support.processes import LOOPBACK

ACCEPT = frame(1, m.MessageAccept(((0, 0),)))[:-8]


class Connection(amqp_load.Connection):
    """A logged-in connection with a session on channel 1."""

    def __init__(self, port):
        self.socket = socket.create_connection((LOOPBACK, port), amqp_load.STALL_SECONDS)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.unparsed, self.unsent = b"", bytearray()
        self.decoder = Decoder(Limits())
        self.next_id = self.complete_below = 0
        self.socket.sendall(HEADERS["0-10"][0])
        while len(self.unparsed) < HEADER_BYTES:
            self.receive()
        self.unparsed = self.unparsed[HEADER_BYTES:]
        for control in m.ConnectionStartOk(response=b"\0guest\0guest"), m.ConnectionTuneOk(), m.ConnectionOpen():
            self.unsent += frame(0, control)
        self.unsent += frame(1, m.SessionAttach(b"load")) + frame(1, m.SessionCommandPoint())
        self.call(m.ExecutionSync())

    def call(self, *commands):
        """Send commands, and wait until they are complete."""
        self.next_id += len(commands)
        self.socket.settimeout(amqp_load.STALL_SECONDS)
        self.socket.sendall(self.unsent + b"".join(frame(1, command, sync=True) for command in commands))
        self.unsent.clear()
        target = self.next_id
        while self.complete_below < target:
            self.read()
        self.socket.setblocking(False)

    def read(self):
        self.receive()
        items = []
        self.unparsed = self.unparsed[self.decoder.decode(self.unparsed, 0, items) :]
        for item in items:
            match item:
                case Transfers():
                    self.take(item.messages)
                case Call(method=m.SessionCompleted([*_, (_, last)])):
                    self.complete_below = last + 1
                case Call(method=m.ExecutionException() | m.ConnectionClose()):
                    sys.exit(f"the broker refused: {item.method}")

    def close(self):
        self.socket.sendall(frame(0, m.ConnectionClose()))
        self.socket.close()


class Publisher(Connection):
    def __init__(self, port, queue, size, headers, exchange=""):
        self.unconfirmed, self.latencies = {}, []
        super().__init__(port)
        self.filler, self.sent = os.urandom(size - 8), 0
        self.encode = TransferEncoder(1, m.MessageTransfer(exchange)).encode
        message_id = uuid.UUID(bytes=amqp_load.VARYING.encode())
        table = encode_map(amqp_load.task_headers()) if headers else None
        delivery = DeliveryProperties(delivery_mode=PERSISTENT, routing_key=queue)
        header = Header(delivery, MessageProperties(size, message_id, application_headers=table))
        self.around_id = encode_header(header).split(message_id.bytes)

    def send(self, count):
        now = time.perf_counter()
        for number in range(self.sent + 1, self.sent + count + 1):
            self.unsent += self.encode((b"%016x" % number).join(self.around_id), number.to_bytes(8) + self.filler)
            self.unconfirmed[self.next_id] = now
            self.next_id += 1
        self.sent += count

    def read(self):
        super().read()
        now = time.perf_counter()
        completed = [each for each in self.unconfirmed if each < self.complete_below]
        self.latencies += [now - self.unconfirmed.pop(each) for each in completed]


class Consumer(Connection):
    received = 0

    def subscribe(self, queue, prefetch, filler):
        self.filler = filler
        self.call(m.MessageSubscribe(queue, "c"), m.MessageSetFlowMode("c", m.WINDOW))
        for credit in m.MessageFlow("c", m.BYTES, m.UNLIMITED), m.MessageFlow("c", m.MESSAGES, prefetch):
            self.unsent += frame(1, credit)  # to wait for these would mean reading the messages that they let through
            self.next_id += 1

    def take(self, messages):
        for _, _, body in messages:
            self.unsent += ACCEPT + self.received.to_bytes(4) * 2
            self.received += 1
            if body != self.received.to_bytes(8) + self.filler:
                sys.exit(f"message {self.received} is missing, repeated, out of order or damaged")
        self.next_id += len(messages)
        self.unsent += frame(1, m.SessionCompleted(((0, self.received - 1),)))

    def finish(self):
        self.call(m.MessageCancel("c"))
