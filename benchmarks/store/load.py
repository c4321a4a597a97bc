"""AMQP traffic for the store's benchmarks. Every message is persistent, confirmed, and checked when it is consumed."""

import struct

from benchmarks.amqp_load import METHOD, Consumer, Publisher, method, pump, short, table

WINDOW = 500
_CHUNK_COUNT = 20_000
_DECLARE_OK = struct.pack(">HH", 50, 11)


class _Publisher(Publisher):
    sent_earlier = 0
    """On other connections. Its messages are numbered on from there, but the broker's confirms start at 1."""

    def send(self, count):
        super().send(count)
        if self.sent_earlier:
            for number in range(self.sent - count + 1, self.sent + 1):
                self.unconfirmed[number - self.sent_earlier] = self.unconfirmed.pop(number)


class Flow:
    """A publisher and a consumer on one durable queue."""

    def __init__(self, broker, queue, size):
        self.broker, self.queue, self.size = broker, queue, size
        self.peak_mib = 0.0
        self._connect()

    def _connect(self):
        self.publisher = _Publisher(self.broker.amqp_port, "guest", "guest")
        self.publisher.prepare(self.queue, {}, self.size, headers=False)
        self.consumer = Consumer(self.broker.amqp_port, "guest", "guest")

    def reconnect(self):
        """After a restart. Everything sent must have been confirmed, and nothing consumed."""
        old = self.publisher
        self._connect()
        self.publisher.filler = old.filler
        self.publisher.sent = self.publisher.sent_earlier = old.sent

    def delay(self, delay_ms):
        """Send what follows through a delaying exchange."""
        exchange = short(f"{self.queue}.later")
        if exchange not in self.publisher.publish:
            arguments = table({"x-delayed-type": "fanout"})
            self.publisher.call(method(40, 10, b"\0\0" + exchange + short("x-delayed-message") + b"\x02" + arguments))
            self.publisher.call(method(50, 20, b"\0\0" + short(self.queue) + exchange + b"\0\0" + table({})))
            self.publisher.publish = method(60, 40, b"\0\0" + exchange + b"\0\0")
        self.publisher.task_headers = table({"x-delay": str(delay_ms)})

    def subscribe(self):
        self.consumer.subscribe(self.queue, WINDOW, self.publisher.filler)

    def run(self, sent=0, received=0):
        """Go on until these totals are reached, noting the broker's memory on the way."""
        while True:
            next_sent = max(min(sent, self.publisher.sent + _CHUNK_COUNT), self.publisher.sent)
            next_received = min(received, self.consumer.received + _CHUNK_COUNT, next_sent)
            pump(self.publisher, self.consumer, next_sent, WINDOW, next_received)
            self.publisher.latencies.clear()
            self.peak_mib = max(self.peak_mib, self.broker.private_mib())
            if self.publisher.sent >= sent and self.consumer.received >= received:
                return

    def waiting_count(self):
        publisher = self.publisher
        publisher.unsent += method(50, 10, b"\0\0" + short(self.queue) + b"\x01" + table({}))
        publisher.flush()
        publisher.socket.settimeout(30)
        while True:
            publisher.receive()
            for kind, payload in publisher.frames():
                if kind == METHOD and payload.startswith(_DECLARE_OK):
                    publisher.socket.setblocking(False)
                    return int.from_bytes(payload[-8:-4], "big")


def check(condition, what):
    if not condition:
        raise SystemExit(f"FAILED: {what}")
