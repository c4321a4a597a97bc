"""Reads everything that a disk holds, in the model's terms."""

from qmesh.broker import Broker
from qmesh.broker.queues.queue import DELIVERY_COUNTS
from qmesh.broker.runtime.timers import unwrap
from qmesh.broker.store import FailedError, Workers
from qmesh.testing import SimulatedDisk
from tests.broker.harness import body_of
from tests.broker.store.simulation import popping
from tests.broker.store.simulation.machine import PLUGINS, Thread
from tests.broker.store.simulation.model import HALVES, TIMERS, Violation


class AtOnce:
    def execute(self, task, *args):
        task(*args)


def copy_log(disk, seed=0):
    """A disk with the same log and no index."""
    copy = SimulatedDisk(seed=seed)
    copy.device = disk.device
    for name, data in disk.contents().items():
        if name.startswith("log/"):
            copy.plant(name, data)
    return copy


def streams_by_place(broker):
    streams = {TIMERS: broker.timers.stream, HALVES: broker.half_messages.stream}
    for queue in broker.queues():
        streams |= {(queue.name, index): backlog.stream for index, backlog in enumerate(queue.backlogs)}
    for topic in broker.topics:
        streams |= {(topic.name, partition.index): partition.stream for partition in topic.partitions}
    return streams


def unreadable(error):
    if not isinstance(error, FailedError):  # a read of what a failed sync never stored
        raise Violation(f"a read failed: {error!r}")


def audit(disk, read_before=None):
    """The facts, according to a broker that is opened on the disk and never started.

    Given the same dictionary as `read_before`, it reads no message twice from a file that has not changed by a byte.
    """
    broker = Broker(Thread("core"), disk, PLUGINS, workers=Workers(*[AtOnce()] * 4))
    facts = {("queue", queue.name): True for queue in broker.queues()}
    for exchange in broker.virtual_host("/").topology.exchanges.values():
        if exchange.name and not exchange.name.startswith(("amq.", "qmesh.")):
            facts["exchange", exchange.name] = True
        facts |= {("binding", binding.destination.name, exchange.name): True for binding in exchange.bindings}
    for topic in broker.topics:
        facts["topic", topic.name] = True
        for group, offsets in topic.cursors.items():
            if group != popping.GROUP:
                facts |= {("cursor", topic.name, index, group): offset for index, offset in offsets.items()}
    facts |= {("checks", *HALVES, half.offset): half.check_count for half in broker.half_messages.pending.values()}
    bodies_in = _bodies_by_segment(disk, {} if read_before is None else read_before)
    delivery_counts = broker.store.table(DELIVERY_COUNTS)
    for place, stream in streams_by_place(broker).items():
        if place not in (TIMERS, HALVES) or stream.next_offset:
            facts["end", *place] = stream.next_offset
        for extent in stream.extents:
            bodies = bodies_in[broker.store.segments.file_for(extent.segment).name].setdefault(stream.id, {})
            offsets, entries = [offset for live in extent.live_ranges() for offset in live], []
            if unread := [offset for offset in offsets if offset not in bodies]:
                broker.store.read(stream, unread, 2**63, entries.extend, unreadable)
                bodies |= {offset: body_of(unwrap(each)[1] if place == TIMERS else each) for offset, each in entries}
            for offset in offsets:
                facts["entry", *place, offset] = bodies[offset]
                if count := delivery_counts.get((stream.id, offset)):
                    facts["returns", *place, offset] = count
    broker.store.abandon()
    return facts


def _bodies_by_segment(disk, read_before):
    return {name: read_before.setdefault(data, {}) for name, data in disk.contents().items()}
