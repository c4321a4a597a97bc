"""What befalls a replica set. Each fault strikes one machine or etcd, and most pass after a while."""

from contextlib import suppress

from qmesh.broker import PreconditionFailedError
from qmesh.broker.store.records import SYNCED_BYTES
from qmesh.broker.store.segments import read_header, segment_names
from tests.broker.store.simulation.audit import copy_log
from tests.broker.store.simulation.model import require
from tests.replication.simulation.etcd import ETCD

DURATIONS_SECONDS = (0.02, 0.3, 1.5, 2.2, 3, 5)
AUDIT_CHANCE = 0.3


class Faults:
    """Data is lost or damaged in one folder at a time, since no promise covers the loss of every copy."""

    def __init__(self, cluster):
        self._cluster, self._world, self._random = cluster, cluster.world, cluster.world.random
        self._counts = cluster.counts
        self._cures = []
        self._snapshots = []
        self._lost = self._damaged = None

    def strike(self, fault):
        cluster = self._cluster
        self._snapshots.append(cluster.etcd.snapshot())
        leader = next((each for each in cluster.machines if each.broker is not None), None)
        machine = leader if leader and self._random.random() < 0.4 else self._random.choice(cluster.machines)
        cluster.trace("FAULT", fault, machine)
        if getattr(self, fault)(machine) is not False:
            self._counts[f"faults: {fault.replace('_', ' ')}"] += 1

    def heal(self):
        self._cluster.trace("HEAL")
        while self._cures:
            self._cures.pop(0)()
        for machine in self._cluster.machines:
            machine.before_operation = None

    def _for_a_while(self, cure, seconds_min=0):
        def once():
            if cure in self._cures:
                self._cures.remove(cure)
                self._cluster.trace("CURE", cure.__qualname__)
                cure()

        self._cures.append(cure)
        self._world.call_later(seconds_min + self._random.choice(DURATIONS_SECONDS), once)

    # Processes

    def crash(self, machine):
        if machine.process is None:
            return False
        self._random.choice([machine.kill, machine.cut_power, machine.cut_power])()
        self._for_a_while(lambda: machine.start())
        if self._random.random() < AUDIT_CHANCE:
            self._world.call_later(0, self._audit, machine)

    def crash_at_a_disk_operation(self, machine):
        """Some seeds count only the rarer operations, with which files are replaced."""
        operations = self._random.choice([None, ("sync",), ("rename", "delete", "truncate")])
        left = self._random.randint(1, 30 if operations is None else 6)

        def before_operation(operation, name):
            nonlocal left
            left -= operations is None or operation in operations
            if not left:
                self._cluster.trace("CRASH", machine, operation, name)
                self._counts[f"crashes at a {operation}"] += 1
                self.crash(machine)

        machine.start()
        machine.before_operation = before_operation

    def cut_all_power(self, _):
        for machine in self._cluster.machines:
            self.crash(machine)

    def restart(self, machine):
        machine.stop()
        self._for_a_while(lambda: machine.start())

    def pause(self, machine):
        if (process := machine.process) is None:
            return False
        process.pause()
        self._for_a_while(lambda: process.resume())

    def switch_over(self, machine):
        leader = self._cluster.leader
        if leader is not None and leader.process.held is None:
            with suppress(PreconditionFailedError):
                return leader.node.switch_over(None if machine is leader else machine.name)
        return False

    def _audit(self, machine):
        cluster = self._cluster
        if machine in cluster.in_sync and not (cluster.etcd.has_gone_back or machine is self._damaged):
            require(machine.member_file.is_whole, f"{machine} is in sync, and its folder is marked as incomplete")
            cluster.check_folder(machine)

    # The network

    def isolate(self, machine):
        others = [each.name for each in self._cluster.machines if each is not machine]
        others += [ETCD] * (self._random.random() < 0.7)
        self._cut([pair for other in others for pair in ((machine.name, other), (other, machine.name))], 1)

    def cut_some_routes(self, _):
        """Each direction by itself."""
        names = [ETCD, *(each.name for each in self._cluster.machines)]
        self._cut([(one, other) for one in names for other in names if one != other and self._random.random() < 0.3])

    def strand(self, machine):
        """It loses etcd, so that a leader has only its followers' promises, and later loses one of them too."""
        other = self._random.choice([each for each in self._cluster.machines if each is not machine])
        self._cut([(machine.name, ETCD)], seconds_min=3)
        self._cluster.run(self._random.choice([1, 2.3]))
        self._cut([(other.name, machine.name)])
        self._random.choice([self.reset_links, self.crash, self.pause])(other)

    def reset_links(self, machine):
        self._cluster.network.reset(machine.name)

    def _cut(self, cuts, seconds_min=0):
        self._cluster.network.cuts.update(cuts)
        self._for_a_while(lambda: self._cluster.network.heal(cuts), seconds_min)

    # etcd

    def stop_etcd(self, _):
        if self._cluster.etcd.is_down:
            return False
        self._cluster.etcd.stop()
        self._for_a_while(lambda: self._cluster.etcd.start())

    def upset_transactions(self, _):
        """They land late, or their answers are lost."""
        etcd, choice = self._cluster.etcd, self._random.choice
        etcd.transaction_delay = lambda *_: choice([0, 0, 0.5, 1.5, 3])
        etcd.loses_answer = lambda *_: choice([False, True])

        def cure():
            etcd.transaction_delay = etcd.loses_answer = lambda *_: False

        self._for_a_while(cure, seconds_min=2)

    def restore_etcd(self, _):
        """From a snapshot or from nothing, which takes longer than a lease."""
        etcd = self._cluster.etcd
        if etcd.is_down or self._lost or self._damaged or not self._cluster.clients.confirmed:
            return False
        etcd.stop()
        etcd.restore(self._random.choice([((), ()), *self._snapshots[-4:]]))
        self._world.call_later(1.1 * self._cluster.settings.lease_seconds, etcd.start)

    # Disks

    def lose_disk(self, machine):
        if not self._may_lose_data():
            return False
        self._lost = machine
        machine.lose_disk()
        self._for_a_while(lambda: machine.start())

    def damage(self, machine):
        """A bit flips anywhere but in the last write, where it couldn't be told from a torn one."""
        if not (self._may_lose_data() and self._cluster.is_healthy()):
            return False
        names = segment_names(machine.disk)
        name = self._random.choice(names)
        data = machine.disk.contents()[name]
        salt = read_header(copy_log(machine.disk), name).salt
        size = data.rfind(salt) - SYNCED_BYTES if name == names[-1] else len(data)
        self._damaged = machine
        self._cluster.damage(machine, name, self._random.randrange(size))

    def slow_disk(self, machine):
        if machine.process is None:
            return False
        thread = machine.process.workers.sync
        if self._random.random() < 0.5:
            thread.hung_until = self._world.now + self._random.choice(DURATIONS_SECONDS)
        else:
            thread.usual_seconds, usual_seconds = 0.1, type(thread).usual_seconds
            self._for_a_while(lambda: setattr(thread, "usual_seconds", usual_seconds))

    def fill_disk(self, machine):
        machine.has_bad_disk = True
        machine.disk.fill(self._random.choice([0, 300, 3000]))
        self._for_a_while(lambda: setattr(machine.disk, "foreign_bytes", 0))

    def fail_syncs(self, machine):
        disk = machine.disk
        machine.has_bad_disk = disk.fails_syncs = True
        self._for_a_while(lambda: setattr(disk, "fails_syncs", False))

    def _may_lose_data(self):
        cluster = self._cluster
        in_sync = cluster.in_sync
        is_mended = self._damaged is None and self._lost in (None, *in_sync)
        return is_mended and len(in_sync) > 1 and not cluster.etcd.has_gone_back
