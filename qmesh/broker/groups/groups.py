"""All of a broker's groups, and the parts that serve them."""

from typing import Final

import msgspec

from qmesh import topic_names
from qmesh.broker.errors import PreconditionFailedError
from qmesh.broker.groups.locks import QueueLocks
from qmesh.broker.groups.members import Members
from qmesh.broker.groups.offsets import Offsets
from qmesh.broker.groups.pop_queue import PopQueues
from qmesh.broker.groups.pops import Pops
from qmesh.broker.groups.retries import Retries
from qmesh.broker.groups.settings import GROUPS, GroupSettings
from qmesh.broker.groups.transactions import Transactions
from qmesh.broker.runtime.context import Context
from qmesh.broker.store import Table
from qmesh.broker.topics.errors import GroupNotFoundError
from qmesh.broker.topics.half_messages import HalfMessages
from qmesh.broker.topics.topic import Topic
from qmesh.broker.topics.topics import Topics
from qmesh.bus_names import HandlerLabel

POP_MODES: Final = Table("pop modes", tuple[str, str], type(None))
"""The groups and topics for which `setConsumeMode` has chosen POP."""
BUS_LABELS = Table("bus labels", tuple[str], HandlerLabel)
_SWEEP_MS: Final = 10_000


class Groups:
    def __init__(self, context: Context, topics: Topics, half_messages: HalfMessages) -> None:
        self._context = context
        self._topics = topics
        self.settings = {each.group_name: each for each in context.store.table(GROUPS).values()}
        """Of every consumer group, by name."""
        self.bus_labels = {group: label for (group,), label in context.store.table(BUS_LABELS).items()}
        """Of the groups that serve the handlers of event buses, by name."""
        self.members = Members(context.loop.clock.seconds)
        self.locks = QueueLocks(context.store, context.loop.clock.seconds)
        self.offsets = Offsets(context, self.members)
        self.retries = Retries(topics, self.locks)
        self.pops = Pops(PopQueues(context, topics, self.offsets, self.retries), self.members)
        self.transactions = Transactions(context, topics, half_messages, self.members)
        topics.watchers.append(self._forget_unused_modes)

    def start(self) -> None:
        self.transactions.start()
        self._context.scheduler.call_every(_SWEEP_MS, self._sweep)

    def ensure(self, name: str) -> GroupSettings:
        """A consumer group is made when it is first used."""
        return self.settings.get(name) or self.declare(GroupSettings(name))

    def declare(self, settings: GroupSettings) -> GroupSettings:
        name = settings.group_name
        topic_names.check_group(name, PreconditionFailedError)
        if name not in self.settings and len(self.settings) >= self._context.settings.groups_max:
            raise GroupNotFoundError(f"the broker has its limit of {len(self.settings)} consumer groups: delete some")
        if any(isinstance(each, int) and each.bit_length() > 31 for each in msgspec.structs.astuple(settings)):
            raise PreconditionFailedError("the numbers in a group's settings must fit in 32 bits")
        self._context.store.put(GROUPS, (name,), settings)
        self.settings[name] = settings
        return settings

    def label(self, name: str, label: HandlerLabel) -> None:
        if self.bus_labels.get(name) != label and label.fits(name):
            self._context.store.put(BUS_LABELS, (name,), label)
            self.bus_labels[name] = label

    def delete(self, name: str, with_offsets: bool) -> None:
        if self.bus_labels.pop(name, None):
            self._context.store.delete(BUS_LABELS, (name,))
        self.settings.pop(name, None)
        self._context.store.delete(GROUPS, (name,))
        self._forget_unused_modes()
        for topic in self._topics:
            topic.gets.pop(name, None)
            topic.send_backs.pop(name, None)
        if with_offsets:
            self.offsets.save()
            self.offsets.handover.release_group(name)
            self.offsets.filters.forget_group(name)
            for topic in self._topics:
                topic.forget_group(name)

    def is_pop_mode(self, name: str, topic: str) -> bool:
        return (name, topic) in self._context.store.table(POP_MODES)

    def set_mode(self, name: str, topic: Topic, is_pop: bool) -> None:
        """Running members are told, and change over at once."""
        self.ensure(name)
        if is_pop:
            self._context.store.put(POP_MODES, (name, topic.name), None)
        else:
            self._context.store.delete(POP_MODES, (name, topic.name))
        for member in self.members.consumers(name):
            if member.client.is_reading:
                member.client.members_changed(name)

    def _forget_unused_modes(self) -> None:
        store = self._context.store
        for name, topic in list(store.table(POP_MODES)):
            if name not in self.settings or self._topics.get(topic) is None:
                store.delete(POP_MODES, (name, topic))

    def of_topic(self, topic: Topic) -> list[str]:
        """The groups that have an offset in a topic, or whose members share its partitions now."""
        sharing = (
            group.name
            for group in self.members.consumer_groups.values()
            if topic.name in group.subscribers and not group.subscribers[topic.name].is_broadcast
        )
        return sorted({*topic.cursors, *sharing})

    def _sweep(self) -> None:
        self.members.expire()
        self.locks.expire()
        self.offsets.sweep()
        self.pops.queues.sweep()
