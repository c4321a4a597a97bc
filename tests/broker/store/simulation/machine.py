"""One run of a broker's process: its threads, taking turns at random, and the faults that strike it."""

import math
from collections import deque

from twisted.internet.task import Clock

from qmesh.broker import Broker, DelayedCall
from qmesh.broker.store import Workers
from qmesh.broker.store.log_end import END_NAME
from qmesh.net.fairness import FairQueue
from tests.broker.store.simulation.codec import TopicCodec
from tests.broker.store.simulation.model import Violation
from tests.support.formats import with_codecs

CRASH_CHANCES = {"recovery": 0.006, "sync": 0.008, "read": 0.002, "compaction": 0.005}
"""Before each disk operation, and three times as much before a sync, when most is at stake."""
FAILED_SYNC_CHANCES = {"recovery": 0.03, "sync": 0.005, "compaction": 0.03}
CRASH_CHANCE_AFTER_A_MOVE = 0.15
"""For the sync of a message's move, and for the first steps after compaction has moved some."""
PREEMPTION_CHANCE = 0.2
TIMER_CHANCE = 0.1
PLUGINS = with_codecs(lambda _: TopicCodec())


class Crash(BaseException):
    """The process ends here. The argument says what it was doing."""


class Thread:
    """A worker, or the core's loop. Time passes only by `Scheduler.run_due`."""

    def __init__(self, name, speed=1):
        self.name = name
        self.speed = speed
        """Its share of the turns, among the threads that have work."""
        self.is_running = False
        self.tasks = deque()
        self.clock = Clock()
        self.fair_queue = FairQueue(self.execute)
        self.fair_queue.clock = self.clock.seconds

    def execute(self, task, *args):
        self.tasks.append((task, args))

    def schedule(self, delay, task):
        return DelayedCall(0, task)


class StoreLoop:
    """The core's loop as the store sees it. A timer runs out at a random moment, which may be long after the rest."""

    def __init__(self, core):
        self.execute = core.execute
        self.timers = deque()

    def schedule(self, delay, task):
        self.timers.append(task)


class Machine:
    def __init__(self, random, disk, trace, faulty):
        self.random = random
        self.disk = disk
        self.faulty = faulty
        self.crash_chances = CRASH_CHANCES
        self.broker = None
        self.client = None
        """Called on the core's loop, at random moments."""
        self.at_rest = lambda: None
        """Called when no thread has work and the store has no timer."""
        self.failed_syncs = set()
        """The names of the threads that had one."""
        self.has_lost_a_write = False
        """Whether the sync of a batch or a checkpoint has failed."""
        self.moved = False
        """Whether the core has moved a message since the last sync."""
        self.interrupted_sync = None
        """The segment whose last write a crash kept from being synced."""
        self._steps_since_packing = math.inf
        self._ending = self._reading = self._unsynced_name = None
        self._trace = trace
        self._threads = [Thread(name, random.choice([1, 3, 9])) for name in ("core", "sync", "read", "compaction")]
        self.core = self._threads[0]
        self.core.speed *= 2
        self._store_loop = StoreLoop(self.core)
        self._client_share = random.choice([0.1, 0.2, 0.4])
        self._running = []  # each was interrupted by the next, in the middle of a disk operation
        disk.before_operation = self._before_operation

    def boot(self, settings, wall_clock):
        workers = Workers(self._store_loop, *self._threads[1:])
        self.broker = Broker(self.core, self.disk, PLUGINS, settings, wall_clock, workers)
        self._reading = self.broker.store.segments.reading

    def step(self):
        """Let the client or one thread do one thing. False if none can."""
        random, timers = self.random.random, self._store_loop.timers
        ready = [each for each in self._threads if each.tasks and not each.is_running]
        is_idle = not (ready or self._running)
        if timers and ((is_idle and self.client is None) or random() < TIMER_CHANCE):
            self.core.execute(timers.popleft())
            ready += [self.core] * (self.core not in ready)
        elif is_idle and not timers:
            self.at_rest()
        # A real thread would wait for this lock, but all of these are one thread, which it lets through.
        if self._running and self._reading._is_owned():
            ready = [each for each in ready if each.name in ("core", "sync")]
        if self.client is not None and (not ready or random() < self._client_share):
            self._run(self.core, self.client, ())
        elif ready:
            thread = ready[0] if len(ready) == 1 else _pick_by_speed(ready, random())
            self._run(thread, *thread.tasks.popleft())
        else:
            return False
        return True

    def run_until_idle(self):
        self.client = None
        for _ in range(100_000):
            if not self.step():
                return
        raise Violation("the broker never comes to rest")

    def _run(self, thread, task, args):
        self._running.append(thread)
        thread.is_running = True
        try:
            task(*args)
        except BaseException as ending:
            self._ending = ending
            raise
        self._running.pop().is_running = False

    def _before_operation(self, operation, name):
        if self._ending is not None:  # no clean-up reaches the disk after a crash
            raise self._ending
        who = self._running[-1].name if self._running else "recovery"
        if who == "core":
            raise Violation(f"the core's loop waited for the disk, to {operation} {name}")
        if self._running and self.random.random() < PREEMPTION_CHANCE:
            for _ in range(1 + self.random.getrandbits(2)):
                self.step()
        self._trace(who, operation, name)
        if not self.faulty:
            return
        syncs_log = who == operation == "sync" and name == self._unsynced_name and name.endswith(".log")
        if who == "sync":
            self._unsynced_name = name if operation == "write" else None
        if self.random.random() < self._crash_chance(who, operation, syncs_log):
            self.interrupted_sync = name if syncs_log else None
            in_checkpoint = who == "sync" and (name == "log" or name.endswith(".tmp"))
            self._ending = Crash("checkpoint" if in_checkpoint else who)
            raise self._ending
        self.disk.fails_syncs = operation == "sync" and self.random.random() < FAILED_SYNC_CHANCES[who]
        if self.disk.fails_syncs:
            self._trace(who, "fails to sync", name)
            self.failed_syncs.add(who)
            self.has_lost_a_write |= who == "sync" and name != END_NAME

    def _crash_chance(self, who, operation, syncs_log):
        after_a_move = (syncs_log and self.moved) or 1 < self._steps_since_packing < 6
        self.moved &= not syncs_log
        self._steps_since_packing = 0 if (who, operation) == ("compaction", "rename") else self._steps_since_packing + 1
        if after_a_move:
            return CRASH_CHANCE_AFTER_A_MOVE
        return self.crash_chances[who] * (3 if operation == "sync" else 1)


def _pick_by_speed(threads, chance):
    """`Random.choices` would take a twentieth of a seed's time."""
    left = chance * sum([each.speed for each in threads])
    for thread in threads:
        left -= thread.speed
        if left < 0:
            break
    return thread
