"""Clients that use a queue, a topic, offsets and delays on whichever node serves, and remember what they were told."""

from contextlib import suppress

from qmesh.broker import BlockedError, TopicSettings
from qmesh.broker.store import DamageError, FailedError
from tests.broker.harness import body_of, message
from tests.broker.store.simulation.model import require

QUEUES = ("busy", "idle")
"""Nobody reads the second, so that its messages keep old segments alive until compaction packs them."""
TOPIC, GROUP = "news", "readers"


class Clients:
    def __init__(self, cluster):
        self._cluster, self._random, self._counts = cluster, cluster.world.random, cluster.counts
        self.sent_count = 0
        self.confirmed = set()
        """The bodies that a leader has acknowledged."""
        self.finished = set()
        """Those that a consumer has settled, which may be gone."""
        self.gone = set()
        """Those whose settlement a leader has synced, which must be gone."""
        self.by_offset = {}
        self.committed_offset = 0

    def act(self, machine, action):
        """Nothing happens unless the node serves, and its process is running."""
        if machine.is_serving and machine.process.held is None:
            with suppress(BlockedError):
                getattr(self, action)(machine.broker)

    def check(self, facts, where):
        """Hold what a folder contains against all that the clients were told."""
        bodies = {body for key, body in facts.items() if key[0] == "entry"}
        lost = self.confirmed - self.finished - bodies
        require(not lost, f"{where} has lost the acknowledged messages {_numbers(lost)}")
        require(not bodies & self.gone, f"{where} has the settled messages {_numbers(bodies & self.gone)} again")
        for offset, body in self.by_offset.items():
            found = facts.get(("entry", TOPIC, 0, offset), body if body in self.finished else None)
            require(found == body, f"{where} has changed or lost the message at offset {offset}")
        require(facts.get(("cursor", TOPIC, 0, GROUP), 0) >= self.committed_offset, f"{where} has lost an offset")

    def publish(self, broker, queue="busy"):
        body = self._new_body()
        self._queue(broker, queue)
        broker.virtual_host("/").publish("", queue, message(body))
        broker.when_synced(lambda: self._confirm(body))

    def publish_and_leave(self, broker):
        self.publish(broker, "idle")

    def consume(self, broker):
        queue = self._queue(broker, "busy")

        def got(delivery):
            if delivery is not None:
                body = body_of(delivery.message)
                require(body not in self.gone, f"the settled message {_numbers([body])} came again")
                self.finished.add(body)
                queue.settle([delivery])
                broker.when_synced(lambda: self.gone.add(body))
                self._counts["deliveries"] += 1

        for _ in range(min(queue.backlogs[0].stream.live_count, 3)):
            queue.get(self._while_open(broker, got), lambda error: None)

    def send(self, broker):
        body = self._new_body()
        offset = self._topic(broker).publish(0, message(body))
        broker.when_synced(lambda: self._confirm(body) or self._see(offset, body))

    def delay(self, broker):
        body, due_ms = self._new_body(), broker.scheduler.now_ms() + self._random.choice([10, 1500, 5000])
        self._topic(broker).publish_at(due_ms, 0, message(body))
        broker.when_synced(lambda: self._confirm(body))

    def pull(self, broker):
        """Read from the group's offset, commit, and drop what was read, as retention would in the end."""
        topic = self._topic(broker)
        partition, start = topic.partition(0), topic.committed(GROUP, 0) or 0
        require(start >= self.committed_offset, "a group's offset went back")

        def pulled(entries):
            for offset, stored in entries:
                self._see(offset, body_of(stored))
                self.finished.add(body_of(stored))
            if entries and (topic.committed(GROUP, 0) or 0) == start:
                end = entries[-1][0] + 1
                topic.commit(GROUP, 0, end)
                partition.trim(end)
                broker.when_synced(lambda: setattr(self, "committed_offset", max(end, self.committed_offset)))
                self._counts["offsets committed"] += 1

        partition.read(start, 4, 10**6, self._while_open(broker, pulled), self._unreadable)

    def checkpoint(self, broker):
        """Start a segment, after which compaction runs."""
        broker.store.pin(broker.store.unpin)

    def _new_body(self):
        self.sent_count += 1
        return (b"%d" % self.sent_count).ljust(self._random.choice([0, 100, 400]))

    def _confirm(self, body):
        self.confirmed.add(body)
        self._counts["messages acknowledged"] += 1

    def _see(self, offset, body):
        require(self.by_offset.setdefault(offset, body) == body, f"offset {offset} has changed its message")

    def _queue(self, broker, name):
        host = broker.virtual_host("/")
        return host.queues.get(name) or host.declare_queue(name, self, durable=True)

    def _topic(self, broker):
        return broker.topics.get(TOPIC) or broker.topics.declare(TOPIC, TopicSettings(partition_count=1))

    def _while_open(self, broker, callback):
        def unless_dropped(result):
            if any(each.broker is broker and each.is_serving for each in self._cluster.machines):
                with suppress(BlockedError):
                    callback(result)

        return unless_dropped

    def _unreadable(self, error):
        is_injected = isinstance(error, DamageError) and self._cluster.has_been_damaged
        require(is_injected or isinstance(error, FailedError), f"a read failed: {error!r}")


def _numbers(bodies):
    return sorted(map(int, bodies))
