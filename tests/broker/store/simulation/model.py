"""What the broker should hold, as a flat dictionary of facts.

    ("queue" | "exchange" | "topic", name)  True        ("binding", queue, exchange)        True
    ("end", name, index)                    next offset ("entry", name, index, offset)      body
    ("cursor", topic, index, group)         offset      ("returns", name, index, offset)    delivery count
    ("checks", HALVES, 0, offset)           count

A place, (name, index), is one priority of a queue, one partition of a topic, the timers or the half messages.
"""

from collections import defaultdict, deque

import attrs

from qmesh.topic_names import TOPIC_PREFIX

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


@attrs.frozen
class Snapshot:
    """What a copy of the store must hold: some facts, plus the first few of some steps."""

    facts: dict
    steps: list


class Model:
    """After a crash the facts must be the acknowledged ones, plus some first few of the steps taken since.

    Nobody waits for a step that only removes entries, so the store may let it linger. It counts as acknowledged with
    the next step that is, or once the broker is at rest.
    """

    def __init__(self):
        self.when_synced = None
        self.offset_floor = 0
        """Where the partitions of topics went on after the last restore."""
        self.highest_end = 0
        """The furthest that readers of any partition may have got, whatever has been restored since."""
        self.go_back_to(Snapshot({}, []))

    def atomic(self):
        """The changes made within `with` are one step."""
        return self

    def __enter__(self):
        self._depth += 1

    def __exit__(self, error_type, *_):
        self._depth -= 1
        if not self._depth and error_type is None:
            self._end_step()

    def _end_step(self):
        step, self._step = self._step, {}
        self._steps.append(step)
        if self._journal is not None:
            self._journal.append(step)
        if not _only_removes_entries(step):
            self.when_synced(lambda: self._acknowledge(step))

    def acknowledge_all(self):
        """Returns whether that acknowledges any change."""
        is_change = any(self._steps)
        while self._steps:
            self._pass_lingering_step()
        return is_change

    def has_unacknowledged_messages(self):
        return any(key[0] == "entry" and body for step in self._steps for key, body in step.items())

    def set(self, key, value):
        """None removes the fact."""
        if value is None:
            self.facts.pop(key, None)
            self._keys[key[0]][key[1]].pop(key, None)
        else:
            self.facts[key] = value
            self._keys[key[0]][key[1]][key] = None
        if key[1] != TRANSIENT:
            self._step[key] = value
        if not self._depth:
            self._end_step()

    def append(self, place, body):
        offset = self.facts.get(("end", *place), 0)
        with self:
            self.set(("entry", *place, offset), body)
            self.set(("end", *place), offset + 1)
        return offset

    def remove(self, place, offset):
        with self:
            for kind in _OF_AN_ENTRY:
                if (key := (kind, *place, offset)) in self.facts:
                    self.set(key, None)

    def forget(self, name):
        """Remove a queue, topic or exchange with all that belongs to it."""
        keys = [key for by_name in self._keys.values() for key in by_name.get(name, ())]
        with self:
            for key in keys + [key for key in self.keys("binding") if key[2] in (name, TOPIC_PREFIX + name)]:
                self.set(key, None)

    def keys(self, kind, name=None):
        if name is None:
            return [key for keys in self._keys[kind].values() for key in keys]
        return list(self._keys[kind][name])

    def offsets(self, place):
        name, index = place
        return sorted([key[3] for key in self._keys["entry"][name] if key[2] == index])

    def start_snapshot(self):
        """Returns a function that ends it. A checkpoint taken between the two calls must agree with its result."""
        facts = {key: value for key, value in self.facts.items() if key[1] != TRANSIENT}
        journal = self._journal = []

        def end():
            self._journal = None
            return Snapshot(facts, journal)

        return end

    def go_back_to(self, snapshot):
        """Expect the next `recover` to find an earlier state."""
        self.facts, self.acknowledged = dict(snapshot.facts), dict(snapshot.facts)
        self._steps, self._step, self._depth, self._journal = deque(snapshot.steps), {}, 0, None
        self._keys = defaultdict(lambda: defaultdict(dict))  # by kind and name, as ordered sets
        for key in self.facts:
            self._keys[key[0]][key[1]][key] = None

    def recover(self, found):
        """Check what a restart found, and go on from there. Returns how many unacknowledged steps were lost."""
        tried = [self._above_floor(self.acknowledged)]
        while tried[-1] != found:
            if not self._steps:
                closest = min([_differences(facts, found) for facts in tried], key=len)
                raise Violation("after a restart: " + "; ".join(closest[:5]))
            _apply(self._steps.popleft(), self.acknowledged)
            tried.append(self._above_floor(self.acknowledged))
        lost_count = len(self._steps)
        self.go_back_to(Snapshot(found, []))
        self._note_ends(found)
        return lost_count

    def _above_floor(self, facts):
        facts = dict(facts)
        if self.offset_floor:
            for key in [key for key in facts if key[0] == "end" and ("topic", key[1]) in facts]:
                facts[key] = max(facts[key], self.offset_floor)
        return facts

    def _acknowledge(self, step):
        while self._steps[0] is not step:
            self._pass_lingering_step()
        _apply(self._steps.popleft(), self.acknowledged)
        self._note_ends(step)

    def _note_ends(self, facts):
        for key, end in facts.items():
            if key[0] == "end" and ("topic", key[1]) in self.acknowledged:
                self.highest_end = max(self.highest_end, end or 0)

    def _pass_lingering_step(self):
        require(_only_removes_entries(self._steps[0]), "an acknowledgement was skipped")
        _apply(self._steps.popleft(), self.acknowledged)


def _only_removes_entries(step):
    return not [key for key, value in step.items() if value is not None or key[0] not in _OF_AN_ENTRY]


def _apply(step, facts):
    for key, value in step.items():
        if value is None:
            facts.pop(key, None)
        else:
            facts[key] = value


def _differences(expected, found):
    lost = [f"lost {key}" for key in expected if key not in found]
    extra = [f"unexpected {key}" for key in found if key not in expected]
    changed = [key for key in found if expected.get(key, found[key]) != found[key]]
    return lost + extra + [f"{key} is {found[key]!r:.20}, not {expected[key]!r:.20}" for key in changed]
