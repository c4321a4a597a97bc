"""AMQP traffic for the store's benchmarks. Every message is persistent, confirmed, and checked when it is consumed."""

from benchmarks.amqp_load import (
    Consumer,
    Publisher,
    bind_queue,
    declare_queue,
    method,
    new_filler,
    publish_to,
    pump,
    short,
    table,
)

WINDOW = 500
_CHUNK_COUNT = 20_000


class Flow:
    """A publisher and a consumer on one durable queue."""

    def __init__(self, broker, queue, size):
        self.broker, self.queue, self.filler = broker, queue, new_filler(size)
        self.peak_mib = 0.0
        self._connect()

    def _connect(self):
        self.publisher = Publisher(self.broker.amqp_port).prepare(self.queue, self.filler)
        self.publisher.call(declare_queue(self.queue))
        self.consumer = Consumer(self.broker.amqp_port)

    @property
    def sent(self):
        """On this connection and on those before it."""
        return self.publisher.numbered_after + self.publisher.sent

    def reconnect(self):
        """After a restart. Everything sent must have been confirmed, and nothing consumed."""
        sent = self.sent
        self._connect()
        self.publisher.numbered_after = sent

    def delay(self, delay_ms):
        """Send what follows through a delaying exchange."""
        exchange = f"{self.queue}.later"
        if short(exchange) not in self.publisher.publish:
            kind, arguments = short(exchange) + short("x-delayed-message"), table({"x-delayed-type": "fanout"})
            self.publisher.call(method(40, 10, b"\0\0" + kind + b"\x02" + arguments))
            self.publisher.call(bind_queue(self.queue, exchange))
            self.publisher.publish = publish_to(exchange, "")
        self.publisher.set_headers({"x-delay": str(delay_ms)})

    def subscribe(self):
        self.consumer.subscribe(self.queue, WINDOW, self.filler)

    def run(self, sent=0, received=0):
        """Go on until these totals are reached, noting the broker's memory on the way."""
        while True:
            next_sent = max(min(sent, self.sent + _CHUNK_COUNT), self.sent)
            next_received = min(received, self.consumer.received + _CHUNK_COUNT, next_sent)
            pump([self.publisher], [self.consumer], next_sent - self.publisher.numbered_after, WINDOW, next_received)
            self.publisher.latencies.clear()
            self.peak_mib = max(self.peak_mib, self.broker.private_mib())
            if self.sent >= sent and self.consumer.received >= received:
                return

    def waiting_count(self):
        return self.publisher.waiting_count(self.queue)


def check(condition, what):
    if not condition:
        raise SystemExit(f"FAILED: {what}")
