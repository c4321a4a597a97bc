"""etcd as the nodes meet it: slow, out of reach, restored from a snapshot or wiped."""

from twisted.internet.defer import Deferred
from zope.interface import implementer

from qmesh.replication.cluster_state import ClusterView
from qmesh.replication.interfaces import CoordinatorError, ICoordinator
from qmesh.replication.memory_coordinator import MemoryCoordinator

ETCD = "etcd"
"""Its name in the network's cuts."""
LATENCY_SECONDS = 0.003
TIMEOUT_SECONDS = 1.0


class Etcd:
    def __init__(self, world, network):
        self.world, self.network = world, network
        self.store = MemoryCoordinator(lambda: world.now)
        self.is_down = False
        self.has_gone_back = False
        self.transaction_delay = lambda name, changes: 0
        """How long a node's transaction takes to land. The node may have given up by then."""
        self.loses_answer = lambda name, changes: False

    @property
    def view(self):
        return ClusterView.decode(self.store.range().result)

    def stop(self):
        self.store.range()  # which ends the leases that are due
        self.is_down = True

    def start(self):
        """Every lease starts afresh, as after an election in etcd."""
        if self.is_down:
            self.is_down = False
            self.store.leases = {lease: (self.world.now + ttl, ttl) for lease, (_, ttl) in self.store.leases.items()}

    def snapshot(self):
        return dict(self.store.keys), dict(self.store.leases)

    def restore(self, snapshot=((), ())):
        """While it is down. Without a snapshot it is wiped."""
        self.store.keys, self.store.leases = map(dict, snapshot)
        self.has_gone_back = True


@implementer(ICoordinator)
class EtcdClient:
    def __init__(self, etcd, process):
        self._etcd, self._process, self._world = etcd, process, etcd.world

    def range(self):
        return self._call(self._etcd.store.range)

    def transact(self, expected, changes):
        etcd, name = self._etcd, self._process.name
        delay, is_lost = etcd.transaction_delay(name, changes), etcd.loses_answer(name, changes)
        return self._call(etcd.store.transact, (expected, changes), delay, is_lost)

    def grant(self, ttl_seconds):
        return self._call(self._etcd.store.grant, (ttl_seconds,))

    def renew(self, lease):
        return self._call(self._etcd.store.renew, (lease,))

    def revoke(self, lease):
        return self._call(self._etcd.store.revoke, (lease,))

    def _call(self, method, args=(), delay=0, is_lost=False):
        world, etcd, process, answer = self._world, self._etcd, self._process, Deferred()
        timeout = world.now + TIMEOUT_SECONDS

        def give_up():
            world.call_at(timeout, process, answer.errback, CoordinatorError("etcd gave no answer"))

        def land(is_awaited):
            is_heard = not etcd.is_down
            result = method(*args).result if is_heard else None
            if is_heard and method == etcd.store.transact:
                etcd.network.trace("etcd", process.name, result, args[1].get("state", "joins"))
            if is_awaited and is_heard and (ETCD, process.name) not in etcd.network.cuts:
                world.call_at(world.now + world.latency(LATENCY_SECONDS), process, answer.callback, result)
            elif is_awaited:
                give_up()

        delay += world.latency(LATENCY_SECONDS)
        is_sent = (process.name, ETCD) not in etcd.network.cuts
        is_awaited = is_sent and not is_lost and delay < TIMEOUT_SECONDS
        if is_sent:
            world.call_at(world.now + delay, None, land, is_awaited)
        if not is_awaited:
            give_up()
        return answer
