"""One member's machine: its disk, and the process that runs its node and, while that leads, its broker."""

import errno

from twisted.internet.defer import Deferred
from zope.interface import implementer

from qmesh.broker import Broker
from qmesh.replication.cluster_state import Member
from qmesh.replication.interfaces import IBrokerHost
from qmesh.replication.member_file import read_member_file
from qmesh.replication.node import Node
from qmesh.testing import SimulatedDisk
from tests.broker.store.simulation.machine import PLUGINS
from tests.broker.store.simulation.model import require
from tests.replication.simulation.etcd import EtcdClient
from tests.replication.simulation.network import Connector
from tests.replication.simulation.world import Process

START_SECONDS = 1_800_000_000
PREEMPTION_CHANCE = 0.1


@implementer(IBrokerHost)
class Machine:
    def __init__(self, cluster, name):
        self.cluster, self.name, self.world = cluster, name, cluster.world
        self.disk = self.new_disk()
        self.clock_rate = 1.0
        self.process = self.node = self.broker = None
        self.is_open_to_clients = False
        self.opening_seconds = 0
        """How long recovery takes."""
        self.has_bad_disk = False
        """Whether it was filled or made to fail, so that the node may end with an error."""
        self.before_operation = None
        """Given each operation on its disk and the file, if it is set."""

    def __repr__(self):
        return self.name

    def new_disk(self):
        return SimulatedDisk(1_000_000, self.world.random.getrandbits(64))

    @property
    def is_serving(self):
        return self.is_open_to_clients and self.node.is_serving

    @property
    def member_file(self):
        copy = SimulatedDisk()
        copy.device = self.disk.device
        if data := self.disk.contents().get("log/member"):
            copy.plant("log/member", data)
        return read_member_file(copy)

    def start(self):
        if self.process is not None:
            return
        cluster, process = self.cluster, Process(self.world, self.name, self.clock_rate)
        self.disk.before_operation = self._before_operation
        self.process, self.node = (
            process,
            Node(
                Member(self.name, self.name),
                cluster.settings,
                disk=self.disk,
                workers=process.workers,
                clock=process.seconds,
                coordinator=EtcdClient(cluster.etcd, process),
                connector=Connector(cluster.network, process),
                host=self,
                on_failure=self._failed,
            ),
        )
        cluster.network.listeners[self.name] = process, self.node
        Deferred.fromCoroutine(self.node.start()).addErrback(lambda failure: self._failed(failure.value))

    def stop(self):
        """As on SIGTERM."""

        def stopped(_):
            require(not self.disk._locked, f"{self} stopped with its folder locked")
            self.kill()

        def stop():
            Deferred.fromCoroutine(self.node.stop()).addCallback(stopped).addErrback(self.cluster.complaints.append)

        if self.process is not None:
            self.process.execute(stop)

    def kill(self):
        self._end(self.disk.kill(), is_noticed=True)

    def cut_power(self):
        self._end(self.disk.cut_power(), is_noticed=False)

    def lose_disk(self):
        self.disk.kill()
        self._end(self.new_disk(), is_noticed=False)

    def _end(self, disk, is_noticed):
        self.cluster.trace(self.name, "ends")
        if self.process is not None:
            self.process.end()
            self.cluster.network.process_ended(self.process, is_noticed)
        self.disk, self.process, self.node, self.before_operation = disk, None, None, None
        self._set_broker(None)

    def _failed(self, error):
        """The process exits, and is started again as a supervisor would."""
        is_injected = getattr(error, "errno", None) in (errno.EIO, errno.ENOSPC) or "disk" in str(error)
        if not (self.has_bad_disk and is_injected):
            self.cluster.complaints.append(error)
        self.cluster.counts["nodes ended by their disks"] += 1
        self.process.execute(self.kill)
        self.world.call_later(1, self.start)

    def _before_operation(self, operation, name):
        if self.before_operation is not None:
            self.before_operation(operation, name)
        # Other threads go on in the middle of compaction, unless they would have to wait for its lock.
        if self.broker is not None and self.process.workers.background.is_running:
            is_locked = self.broker.store.segments.reading._is_owned()
            if not (is_locked or self.cluster.is_preempting) and self.world.random.random() < PREEMPTION_CHANCE:
                self.cluster.is_preempting = True
                self.world.run(0.004)
                self.cluster.is_preempting = False

    def _set_broker(self, broker):
        self.broker, self.is_open_to_clients = broker, False
        self.cluster.watch_leaders()

    # IBrokerHost

    def open(self, replicas):
        process, disk, opened = self.process, self.disk, Deferred()

        def recover():
            settings, wall_clock = self.cluster.broker_settings, lambda: START_SECONDS + self.world.now
            return Broker(process, disk, PLUGINS, settings, wall_clock, process.workers, replicas=replicas)

        def recovered():
            try:
                broker = recover()
            except Exception as error:
                return process.execute(opened.errback, error)
            if process.is_alive:
                broker.on_failure = self._failed
                self._set_broker(broker)
                process.execute(opened.callback, None)

        process.schedule(self.opening_seconds, lambda: process.workers.sync.execute(recovered))
        return opened

    def serve(self):
        require(self.node.is_serving, f"{self} let clients in without a lease")
        self.is_open_to_clients = True
        self.cluster.counts["terms served"] += 1

    def close(self):
        closed, self.is_open_to_clients = Deferred(), False
        self.broker.close().add_done_callback(lambda _: self.process.execute(closed.callback, None))
        return closed.addCallback(lambda _: self._set_broker(None))
