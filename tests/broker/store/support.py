"""A core on a simulated disk, and ways to damage what it wrote."""

from twisted.logger import formatEvent, globalLogPublisher

from qmesh.broker import BrokerSettings
from qmesh.broker.repair.salvage import salvage
from qmesh.broker.store.segments import segment_names
from qmesh.testing import SimulatedDisk
from tests.broker.harness import CoreTestCase
from tests.broker.store.simulation.machine import Crash


def crashing(disk, changes_allowed, first_name=None):
    """Have every change to a disk after a few raise `Crash`, counting from the first change to some file."""
    changes = []

    def crash(operation, name):
        if operation not in ("open", "read") and (changes or first_name in (None, name)):
            changes.append(operation)
        if len(changes) > changes_allowed:
            raise Crash

    disk.before_operation = crash
    return disk


def backup_of(disk):
    """Another disk with the same segments."""
    backup, files = SimulatedDisk(disk.capacity_bytes), disk.contents()
    for name in segment_names(disk):
        backup.plant(name, files[name])
    return backup


class StoreTestCase(CoreTestCase):
    settings = BrokerSettings(segment_bytes=20_000, cache_bytes=5000)
    capacity_bytes = 1 << 30

    def setUp(self):
        self.events = []
        globalLogPublisher.addObserver(self.events.append)
        self.addCleanup(globalLogPublisher.removeObserver, self.events.append)
        super().setUp()

    def make_disk(self):
        return SimulatedDisk(self.capacity_bytes)

    @property
    def logged(self):
        return "\n".join(map(formatEvent, self.events))

    def cut_power(self):
        self.kill()
        self.disk = self.disk.cut_power()

    def drain(self, name="q"):
        """By way of a consumer, since a small cache may shed a payload before `get` has returned it."""
        consumer = self.consume(name)
        consumer.subscription.cancel()
        self.host.queues[name].settle(consumer.deliveries)
        self.pump()
        return consumer.bodies

    def publish_singly(self, bodies, **options):
        """Each in a batch of its own."""
        for body in bodies:
            self.publish(body, **options)

    def segments(self):
        return segment_names(self.disk)

    def log_bytes(self):
        return sum(len(data) for name, data in self.disk.contents().items() if name.startswith("log/"))

    def find(self, needle):
        """The file and place of the first record that contains some bytes, leaving out checkpoints."""
        for name in self.segments():
            found = salvage(self.disk, name)
            for place, length, _, _ in found.records[not found.segment.packed :]:
                if needle in found.data[place : place + length]:
                    return name, place
        raise LookupError(needle)

    def overwrite(self, name, place, new):
        data = self.disk.contents()[name]
        self.disk.plant(name, data[:place] + new + data[place + len(new) :])

    def flip(self, name, place):
        self.overwrite(name, place, bytes([self.disk.contents()[name][place] ^ 0x10]))

    def damage(self, needle):
        name, place = self.find(needle)
        self.flip(name, place)
        return name, place
