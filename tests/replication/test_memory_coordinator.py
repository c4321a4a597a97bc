from twisted.internet.task import Clock
from twisted.trial.unittest import SynchronousTestCase

from qmesh.replication.memory_coordinator import MemoryCoordinator
from tests.replication.coordinator_contract import CoordinatorContract


class MemoryCoordinatorTests(CoordinatorContract, SynchronousTestCase):
    def setUp(self):
        clock = Clock()
        self.coordinator, self.wait = MemoryCoordinator(clock.seconds), clock.advance
