"""Three machines, etcd and their clients, with the checks that hold whatever befalls them."""

import errno
import os
from collections import Counter
from random import Random

from twisted.logger import LogLevel, formatEvent, globalLogPublisher
from twisted.python.failure import Failure

from qmesh.broker import BrokerSettings
from qmesh.broker.store import DamageError, FailedError, FencedError
from qmesh.broker.store.replicas import MEMBER_NAME
from qmesh.broker.store.segments import segment_names
from qmesh.replication.detach import detach
from qmesh.replication.manifest import survey
from qmesh.replication.settings import ReplicationSettings
from tests.broker.store.simulation.audit import audit, copy_log
from tests.broker.store.simulation.model import Violation, require
from tests.replication.simulation.clients import Clients
from tests.replication.simulation.etcd import Etcd
from tests.replication.simulation.machine import Machine
from tests.replication.simulation.network import Network
from tests.replication.simulation.world import World

NAMES = ("a", "b", "c")


class Cluster:
    """Use it as a context manager, within which the log is watched and the seed also draws ids and salts."""

    def __init__(self, seed=0, trace=None, **settings):
        self.world = World(Random(seed))
        self.settings = ReplicationSettings(**{"segment_bytes": 2000, "reserve_bytes": 8000} | settings)
        self.broker_settings = BrokerSettings(
            segment_bytes=self.settings.segment_bytes, disk_reserve_bytes=self.settings.reserve_bytes, cache_bytes=2000
        )
        self.counts = Counter()
        self.complaints = []
        self.log = []
        self.has_been_damaged = self.is_preempting = False
        self._trace = trace
        self._audited = {}
        self.network = Network(self.world, self.trace, self.counts)
        self.etcd = Etcd(self.world, self.network)
        self.clients = Clients(self)
        self.machines = [Machine(self, name) for name in NAMES]

    def __enter__(self):
        self._urandom, os.urandom = os.urandom, self.world.random.randbytes
        globalLogPublisher.addObserver(self._observe_log)
        return self

    def __exit__(self, *_):
        os.urandom = self._urandom
        globalLogPublisher.removeObserver(self._observe_log)

    def trace(self, *words):
        if self._trace is not None:
            running = self.world.running
            self._trace(f"{self.world.now:8.4f}", running.name if running else "-", *(str(w)[:400] for w in words))

    @property
    def leader(self):
        """The machine that serves, if any does."""
        return next((each for each in self.machines if each.is_serving), None)

    @property
    def in_sync(self):
        """The machines whose folders etcd names."""
        state = self.etcd.view.state
        return [each for each in self.machines if state and each.member_file.folder_id in state.in_sync]

    def run(self, seconds):
        self.world.run(seconds)
        for complaint in self.complaints:
            cause = complaint.value if isinstance(complaint, Failure) else complaint
            if isinstance(cause, Violation):
                raise cause
            raise Violation(f"a node went wrong: {cause!r}") from cause if isinstance(cause, BaseException) else None

    def run_until(self, condition, seconds_max=30, step_seconds=0.05):
        """Whether it came true in time."""
        end = self.world.now + seconds_max
        while not (is_met := condition()) and self.world.now < end:
            self.run(step_seconds)
        return bool(is_met)

    def is_healthy(self):
        """Whether one node serves, with every other in sync and live."""
        leader = self.leader
        return leader is not None and len(leader.node._leader.successors()) == len(self.machines) - 1

    def copies_are_identical(self):
        first, *others = [segments_of(each.disk) for each in self.machines]
        return all(each == first for each in others)

    def check_folder(self, machine):
        """A store can be opened on it, and has all that was acknowledged."""
        copy = copy_log(machine.disk)
        copy.delete(MEMBER_NAME)
        running, self.world.running = self.world.running, None
        self.clients.check(audit(copy, self._audited), f"the folder of {machine}")
        self.world.running = running
        self.counts["folders read whole"] += 1

    def damage(self, machine, name, place):
        data = bytearray(machine.disk.contents()[name])
        self.trace("DAMAGE", machine, name, place)
        data[place] ^= 1
        machine.disk.plant(name, data)
        self.has_been_damaged = True

    def form_a_new_set(self):
        """What an operator does when etcd has gone back and no leader was there to mend it."""
        self.counts["sets formed anew by an operator"] += 1
        for machine in self.machines:
            machine.kill()
        whole = [each for each in self.machines if each.member_file.is_whole and each.member_file.set_id]
        newest = max(whole, key=lambda each: survey(each.disk)[0].committed)
        detach(newest.disk)
        for machine in self.machines:
            if machine is not newest:
                machine.lose_disk()
        self.etcd.restore()
        newest.start()
        self.run(1)

    def watch_leaders(self):
        """Only nodes with a broker can serve, so there is nothing to check while just one has."""
        has_rivals = sum(each.broker is not None for each in self.machines) > 1
        self.world.after_task = self._check_one_serves if has_rivals else None

    def _check_one_serves(self):
        serving = [each for each in self.machines if each.broker is not None and each.node.is_serving]
        require(len(serving) < 2, f"two nodes serve at once: {serving}")

    def _observe_log(self, event):
        running = self.world.running
        if running is not None and not running.is_alive:  # its last job is still unwinding
            return
        self.log.append(event)
        if self._trace is not None:
            self.trace("log", formatEvent(event))
        if event["log_level"] >= LogLevel.error and "refusal" not in event:
            error = event["log_failure"].value if "log_failure" in event else event.get("error")
            is_injected = isinstance(error, FailedError) or getattr(error, "errno", None) in (errno.EIO, errno.ENOSPC)
            is_injected |= isinstance(error, DamageError) and self.has_been_damaged
            if not is_injected or isinstance(error, FencedError):  # a change of leader is no cause for alarm
                self.complaints.append(error or formatEvent(event))


def segments_of(disk):
    """The segments by name, without the zeros that were written ahead."""
    contents = disk.contents()
    return {name: contents[name].rstrip(b"\0") for name in segment_names(disk)}
