"""One run of a broker's process: its threads, taking turns at random, and the faults that strike it."""

import math
from collections import deque

from twisted.internet.task import Clock

from qmesh.broker import Broker, DelayedCall
from qmesh.broker.store import Workers
from tests.broker.harness import CODEC
from tests.broker.store.simulation.model import require
from tests.support.formats import with_codecs

CRASH_CHANCES = {"recovery": 0.006, "sync": 0.008, "read": 0.002, "compaction": 0.005}
"""Before each disk operation, and three times as much before a sync, when most is at stake."""
FAILED_SYNC_CHANCES = {"recovery": 0.03, "sync": 0.005, "compaction": 0.03}
CRASH_CHANCE_AFTER_A_MOVE = 0.15
"""For the sync of a message's move, and for the first steps after compaction has moved some."""
PREEMPTION_CHANCE = 0.2
TIMER_CHANCE = 0.1


class Crash(BaseException):
    """The process ends here. The argument says what it was doing."""


class Thread:
    """A worker, or the core's loop. Time passes only by `Scheduler.run_due`."""

    def __init__(self, name):
        self.name = name
        self.tasks = deque()
        self.clock = Clock()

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
        self.broker = None
        self.client = None
        """Called on the core's loop, at random moments."""
        self.at_rest = lambda: None
        """Called when no thread has work and the store has no timer."""
        self.failed_syncs = set()
        """The names of the threads that had one."""
        self.moved = False
        """Whether the core has moved a message since the last sync."""
        self.interrupted_sync = None
        """The segment whose sync a crash prevented."""
        self._steps_since_packing = math.inf
        self._ending = None
        self._trace = trace
        self._threads = [Thread(name) for name in ("core", "sync", "read", "compaction")]
        self._speeds = {thread: random.choice([1, 3, 9]) for thread in self._threads}
        self.core = self._threads[0]
        self._speeds[self.core] *= 2
        self._store_loop = StoreLoop(self.core)
        self._client_share = random.choice([0.1, 0.2, 0.4])
        self._running = []  # each was interrupted by the next, in the middle of a disk operation
        disk.before_operation = self._before_operation

    def boot(self, settings, wall_clock):
        workers = Workers(self._store_loop, *self._threads[1:])
        self.broker = Broker(self.core, self.disk, with_codecs(lambda _: CODEC), settings, wall_clock, workers)

    def step(self):
        """Let the client or one thread do one thing. False if none can."""
        timers, is_idle = self._store_loop.timers, not (self._running or any(each.tasks for each in self._threads))
        if timers and ((is_idle and self.client is None) or self.random.random() < TIMER_CHANCE):
            self.core.execute(timers.popleft())
        elif is_idle and not timers:
            self.at_rest()
        # A real thread would wait for this lock, but all of these are one thread, which it lets through.
        locked = self.broker.store._reader._segments.reading._is_owned()
        ready = [each for each in self._threads[: 2 if locked else 4] if each.tasks and each not in self._running]
        if self.client is not None and (not ready or self.random.random() < self._client_share):
            self._run(self.core, self.client, ())
        elif ready:
            (thread,) = self.random.choices(ready, [self._speeds[each] for each in ready])
            self._run(thread, *thread.tasks.popleft())
        else:
            return False
        return True

    def run_until_idle(self):
        self.client = None
        for _ in range(100_000):
            if not self.step():
                return
        require(False, "the broker never comes to rest")

    def _run(self, thread, task, args):
        self._running.append(thread)
        try:
            task(*args)
        except BaseException as ending:
            self._ending = ending
            raise
        self._running.pop()

    def _before_operation(self, operation, name):
        if self._ending is not None:  # no clean-up reaches the disk after a crash
            raise self._ending
        who = self._running[-1].name if self._running else "recovery"
        require(who != "core", f"the core's loop waited for the disk, to {operation} {name}")
        if self._running and self.random.random() < PREEMPTION_CHANCE:
            for _ in range(self.random.randint(1, 4)):
                self.step()
        self._trace(who, operation, name)
        syncs_log = (who, operation) == ("sync", "sync") and name.endswith(".log")
        if self.faulty and self.random.random() < self._crash_chance(who, operation, syncs_log):
            self.interrupted_sync = name if syncs_log else None
            in_checkpoint = who == "sync" and (name == "log" or name.endswith(".tmp"))
            self._ending = Crash("checkpoint" if in_checkpoint else who)
            raise self._ending
        self.disk.fails_syncs = self.faulty and operation == "sync" and self.random.random() < FAILED_SYNC_CHANCES[who]
        if self.disk.fails_syncs:
            self._trace(who, "fails to sync", name)
            self.failed_syncs.add(who)

    def _crash_chance(self, who, operation, syncs_log):
        after_a_move = (syncs_log and self.moved) or 1 < self._steps_since_packing < 6
        self.moved &= not syncs_log
        self._steps_since_packing = 0 if (who, operation) == ("compaction", "rename") else self._steps_since_packing + 1
        return CRASH_CHANCE_AFTER_A_MOVE if after_a_move else CRASH_CHANCES[who] * (3 if operation == "sync" else 1)
