"""A group that pops. The broker saves its leases when it likes, so they are no facts of the model.

The consumers remember instead what they were answered, and check each delivery and each restart against that.
"""

import math
from functools import partial

import attrs
from twisted.internet.defer import CancelledError, Deferred

from qmesh.broker import BlockedError, LimitError, NotFoundError, Session
from qmesh.broker.groups.settings import GroupSettings
from qmesh.broker.store import FailedError
from qmesh.broker.topics.errors import InvalidHandleError
from qmesh.topic_names import dead_letter_topic
from tests.broker.harness import body_of
from tests.broker.store.simulation.codec import message_group
from tests.broker.store.simulation.model import require

GROUP = "poppers"
DEAD_LETTERS = dead_letter_topic(GROUP)
POPPED_TOPICS = ("news", "news", "news", "trace")
_REACTIONS = ("acknowledge_pop", "acknowledge_pop", "acknowledge_stale", "renew", "pop")
_EXPECTED = BlockedError, CancelledError, FailedError, InvalidHandleError, LimitError, NotFoundError


@attrs.define
class PopHistory:
    """What the consumers remember across crashes. Each key is (place, offset, body)."""

    is_ordered: bool
    finished: set = attrs.Factory(set)
    """Acknowledged or given up, whether or not that reached the disk."""
    answered: set = attrs.Factory(set)
    """Those of them that must never come again."""
    renewed: dict = attrs.Factory(dict)
    """The handle and the end of each lease whose latest change was answered."""

    def forget_answers(self):
        """A restore takes the broker back to before them."""
        self.answered.clear()
        self.renewed.clear()


class Poppers:
    client_id, is_reading = "popper", True

    def __init__(self, clients, history):
        self._clients, self._history = clients, history
        self._broker, self._model, self._world = clients.broker, clients.model, clients.world
        self._random, self._count = clients.random, clients.count
        self._pops = Session(self._broker, self._broker.users.guest).topics.pops
        self._held = dict(history.renewed)
        self._stale = []
        self._give_up = self._broker.groups.retries.give_up
        self._broker.groups.retries.give_up = self._watch_give_up
        for topic in [each for each in self._broker.topics if each.name in POPPED_TOPICS]:
            for partition in topic.partitions:
                self._check_recovered(partition)

    def _check_recovered(self, partition):
        if queue := partition.popped.get(GROUP):
            self._count("leases recovered", len(queue.leases))
        dead = {body for _, _, body in self._keys((DEAD_LETTERS, 0))}
        for key in self._keys((partition.topic.name, partition.index)):
            has_passed = queue is not None and queue.has_passed(key[1])
            require(key in self._history.finished or not has_passed, f"the popping group lost {key[:2]}")
            require(has_passed or key not in self._history.answered, f"the acknowledged {key[:2]} is back")
            require(has_passed or key[2] not in dead, f"the dead letter {key[:2]} is back")
            if not has_passed:
                self._history.finished.discard(key)

    def _keys(self, place):
        return [(place, offset, self._model.facts["entry", *place, offset]) for offset in self._model.offsets(place)]

    def _is_kept(self, key):
        return self._model.facts.get(("entry", *key[0], key[1])) == key[2]

    def unfinished(self, place):
        return [key for key in self._keys(place) if key not in self._history.finished]

    def offsets_needed(self, place):
        """The oldest that retention must keep for the group, or nothing if it doesn't pop the topic."""
        if GROUP not in self._broker.topics.find(place[0]).cursors:
            return []
        return [min([offset for _, offset, _ in self.unfinished(place)], default=math.inf)]

    def _then(self, result, done):
        """Outside the Deferred, which would swallow a violation."""

        def failed(error):
            require(isinstance(error, _EXPECTED), f"a request of the popping group failed: {error!r}")

        execute = self._broker.loop.execute
        result.addCallbacks(partial(execute, done), lambda failure: execute(failed, failure.value))

    def pop(self, name=None, count_max=None):
        name, random = name or self._random.choice(POPPED_TOPICS), self._random
        if GROUP not in self._broker.groups.settings:
            settings = GroupSettings(GROUP, retry_max_times=1, consume_message_orderly=self._history.is_ordered)
            self._broker.groups.declare(settings)
        result = self._pops.pop(
            self,
            GROUP,
            name,
            count_max=count_max or random.randint(1, 6),
            invisible_ms=random.choice([900, 2500, 20_000]),
            wait_ms=random.choice([0, 0, 1000]),
            from_first=True,
            with_retries=False,
        )
        self._then(result, partial(self._popped, len(self._world.times_ms)))

    def _popped(self, asked_at_step, popped):
        # A lease may end while its answer waits for the disk, and a later pop's answer may then come first.
        waited_until_ms = max(self._world.times_ms[asked_at_step:], default=0)
        popped = [each for each in popped if each.visible_at_ms > waited_until_ms]
        for each in popped:
            key = (each.topic, each.handle.queue_id), each.handle.offset, body_of(each.message)
            require(key in self._world.stored_ms, f"{key[:2]} was popped with another's body")
            require(key not in self._history.answered, f"the acknowledged {key[:2]} was popped")
            if earlier := self._held.get(key):
                require(self._world.latest_ms >= earlier[1], f"{key[:2]} was popped while it was invisible")
                self._stale.append((key, earlier[0]))
            if self._history.is_ordered and self._is_kept(key):
                self._check_order(key)
            self._history.renewed.pop(key, None)
            self._held[key] = each.handle, each.visible_at_ms
            self._count("messages popped" if each.attempt == 1 else "messages popped again")
        # Left to the seed's own actions, most leases would end or meet a crash first.
        for action in self._random.choices(_REACTIONS, k=0 if self._broker.is_closing else len(popped)):
            self._clients.act(action)

    def _check_order(self, key):
        place, offset, body = key
        for other in self._keys(place):
            if other[1] < offset and message_group(other[2]) == message_group(body):
                require(other in self._history.finished, f"{key[:2]} overtook {other[:2]} of its message group")
                self._history.answered.add(other)  # or else a crash would bring it back out of order
                self._count("messages popped in order")

    def _pick_valid(self):
        key = self._clients.pick(self._held)
        handle, visible_at_ms = self._held.pop(key)
        self._history.renewed.pop(key, None)
        if self._broker.groups.pops.queues.holder(GROUP, key[0][0], handle) is None:
            require(self._world.latest_ms >= visible_at_ms or not self._is_kept(key), f"{key[:2]} lost its lease")
            raise NotFoundError
        return key, handle

    def acknowledge_pop(self):
        key, handle = self._pick_valid()

        def answered(results):
            require(results == [True], f"the handle of {key[:2]} was refused")
            self._history.answered.add(key)
            self._count("pops acknowledged")

        self._history.finished.add(key)
        self._stale.append((key, handle))
        self._then(self._pops.ack(GROUP, key[0][0], [handle]), answered)

    def acknowledge_stale(self):
        key, handle = self._clients.pick(self._stale)
        result = self._pops.ack(GROUP, key[0][0], [handle])
        self._then(result, lambda results: require(results == [False], f"a stale handle acknowledged {key[:2]}"))
        self._count("stale handles")

    def renew(self):
        key, handle = self._pick_valid()
        invisible_ms = self._random.choice([0, 900, 60_000])
        visible_at_ms = self._world.now_ms + invisible_ms

        def answered(new):
            if self._world.latest_ms < visible_at_ms - 1:  # The broker's clock rounds down.
                self._held[key] = self._history.renewed[key] = new, visible_at_ms - 1
            self._count("leases renewed")

        self._stale.append((key, handle))
        self._then(self._pops.change_invisibility(GROUP, key[0][0], handle, invisible_ms), answered)

    def give_up(self):
        key, handle = self._pick_valid()
        self._then(Deferred.fromCoroutine(self._pops.dead_letter(GROUP, key[0][0], handle)), lambda _: None)

    def _watch_give_up(self, group, topic, message, attempts):
        body = body_of(message)
        if ("topic", DEAD_LETTERS) not in self._model.facts:
            self._broker.topics.system_topic(DEAD_LETTERS)
            self._clients.define("topic", DEAD_LETTERS, 1)
        self._give_up(group, topic, message, attempts)
        self._clients.append((DEAD_LETTERS, 0), body)
        places = [(topic.name, each.index) for each in topic.partitions]
        for key in [key for place in places for key in self._keys(place) if key[2] == body]:
            self._history.finished.add(key)
            self._history.renewed.pop(key, None)
            self._held.pop(key, None)
        self._count("popped dead letters")

    def drain(self):
        """Take one step towards the end, and return whether any message is left."""
        while self._held:
            self._clients.act("acknowledge_pop")
        places = [key[1:] for key in self._model.keys("end") if key[1] in POPPED_TOPICS]
        names = sorted({place[0] for place in places if self.unfinished(place)})
        for name in names:
            self.pop(name, count_max=32)
        return bool(names)
