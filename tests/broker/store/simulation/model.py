"""What the broker should hold, as a flat dictionary of facts.

    ("queue" | "exchange" | "topic", name)  True        ("binding", queue, exchange)        True
    ("end", name, index)                    next offset ("entry", name, index, offset)      body
    ("cursor", topic, index, group)         offset      ("returns", name, index, offset)    count
    ("checks", HALVES, 0, offset)           count

A place, (name, index), is one priority of a queue, one partition of a topic, the timers or the half messages.
"""

from collections import deque
from contextlib import contextmanager

from qmesh.broker.routing.topic_exchange import TOPIC_PREFIX

TIMERS = ("timers", 0)
HALVES = ("halves", 0)
TRANSIENT = "transient"
"""The name of the queue that isn't durable."""
_OF_AN_ENTRY = ("entry", "returns", "checks")


class Violation(BaseException):
    """The broker broke a promise. Not an `Exception`, which the core would catch and log."""


def require(condition, what):
    if not condition:
        raise Violation(what)


class Model:
    """After a crash the facts must be the acknowledged ones, plus some first few of the steps taken since.

    Nobody waits for a step that only removes entries, so the store may let it linger. It counts as acknowledged with
    the next step that is, or once the broker is at rest.
    """

    def __init__(self):
        self.facts = {}
        self.acknowledged = {}
        self.when_synced = None
        self._steps = deque()
        self._step = None

    @contextmanager
    def atomic(self):
        if self._step is not None:
            yield
            return
        step = self._step = {}
        yield
        self._step = None
        self._steps.append(step)
        if not _only_removes_entries(step):
            self.when_synced(lambda: self._acknowledge(step))

    def acknowledge_all(self):
        """Returns whether that acknowledges any change."""
        is_change = any(self._steps)
        while self._steps:
            self._pass_lingering_step()
        return is_change

    def set(self, key, value):
        """None removes the fact."""
        with self.atomic():
            _apply({key: value}, self.facts)
            if key[1] != TRANSIENT:
                self._step[key] = value

    def append(self, place, body):
        offset = self.facts.get(("end", *place), 0)
        with self.atomic():
            self.set(("entry", *place, offset), body)
            self.set(("end", *place), offset + 1)
        return offset

    def remove(self, place, offset):
        with self.atomic():
            for kind in _OF_AN_ENTRY:
                self.set((kind, *place, offset), None)

    def forget(self, name):
        """Remove a queue, topic or exchange with all that belongs to it."""
        with self.atomic():
            for key in [key for key in self.facts if {name, TOPIC_PREFIX + name} & set(key[1:3])]:
                self.set(key, None)

    def keys(self, kind, name=None):
        return [key for key in self.facts if key[0] == kind and name in (None, key[1])]

    def offsets(self, place):
        return sorted(key[3] for key in self.keys("entry", place[0]) if key[2] == place[1])

    def recover(self, found):
        """Check what a restart found, and go on from there. Returns how many unacknowledged steps were lost."""
        facts = dict(self.acknowledged)
        closest = _differences(facts, found)
        while closest and self._steps:
            _apply(self._steps.popleft(), facts)
            closest = min(closest, _differences(facts, found), key=len)
        require(not closest, "after a restart: " + "; ".join(closest[:5]))
        lost_count = len(self._steps)
        self.facts, self.acknowledged = facts, dict(facts)
        self._steps.clear()
        self._step = None
        return lost_count

    def _acknowledge(self, step):
        while self._steps[0] is not step:
            self._pass_lingering_step()
        _apply(self._steps.popleft(), self.acknowledged)

    def _pass_lingering_step(self):
        require(_only_removes_entries(self._steps[0]), "an acknowledgement was skipped")
        _apply(self._steps.popleft(), self.acknowledged)


def _only_removes_entries(step):
    return all(value is None and key[0] in _OF_AN_ENTRY for key, value in step.items())


def _apply(step, facts):
    for key, value in step.items():
        if value is None:
            facts.pop(key, None)
        else:
            facts[key] = value


def _differences(expected, found):
    if expected == found:
        return []
    lost = [f"lost {key}" for key in expected if key not in found]
    extra = [f"unexpected {key}" for key in found if key not in expected]
    changed = [key for key in found if expected.get(key, found[key]) != found[key]]
    return lost + extra + [f"{key} is {found[key]!r:.20}, not {expected[key]!r:.20}" for key in changed]
