"""Whether subscriptions have work left, judged from the broker alone so that it holds for workers anywhere."""

import threading
import time
from collections.abc import Collection
from typing import NamedTuple

from qmesh.bus_names import DUE_MS, TIMER, TIMER_NOTICE, TIMER_TAG
from qmesh.client import MessageQueue
from qmesh.events.backends.rocketmq.layout import Layout, int_property
from qmesh.events.backends.rocketmq.topics import Topics
from qmesh.events.envelopes import Subscription

NOTICE_SECONDS = 60  # If a delayed message is this late, its send is taken to have failed.


class _Notice(NamedTuple):
    tag: str
    due_ms: int
    queue: MessageQueue
    offset: int


class Progress:
    def __init__(self, layout: Layout, topics: Topics) -> None:
        self._layout = layout
        self._topics = topics
        self._lock = threading.Lock()
        self._finished_to: dict[tuple[Subscription, MessageQueue], int] = {}
        self._timers_read_to: dict[MessageQueue, int] = {}
        self._pending: dict[str, _Notice] = {}  # By the timer's id.
        self._arrived: dict[str, int] = {}

    def unfinished(self, subscriptions: Collection[Subscription]) -> list[Subscription]:
        with self._lock:
            ends = self._ends()
            if any(ends.get(queue, offset) < offset for queue, offset in self._timers_read_to.items()):
                self._timers_read_to.clear()  # The broker has restarted empty.
            if busy := self._with_timers(subscriptions, ends) or self._behind(subscriptions, ends, ask_group=True):
                return busy
            # A handler may have published while we were looking at the others.
            self._topics.catch_up(ends)
            ends = self._ends()
            busy = self._with_timers(subscriptions, ends) or self._behind(subscriptions, ends, ask_group=False)
            if not busy:
                self._finished_to.clear()  # By the next drain, these offsets may belong to other events.
            return busy

    def forget(self) -> None:
        with self._lock:
            self._finished_to.clear()

    def _ends(self) -> dict[MessageQueue, int]:
        return self._topics.ends(self._topics.queues(self._layout.events_topic, self._layout.later_topic))

    def _behind(
        self, subscriptions: Collection[Subscription], ends: dict[MessageQueue, int], *, ask_group: bool
    ) -> list[Subscription]:
        return [
            subscription
            for subscription in subscriptions
            if any(self._is_behind(subscription, queue, end, ask_group) for queue, end in ends.items())
        ]

    def _is_behind(self, subscription: Subscription, queue: MessageQueue, end: int, ask_group: bool) -> bool:
        start = self._finished_to.get((subscription, queue), 0)
        if start < end and ask_group:
            committed = self._topics.admin.committed_offset(self._layout.group_of(subscription), queue).result()
            start = max(start, committed or 0)
        # An offset alone does not tell, since a group is slow to commit its way past other types' events.
        if next(self._topics.read(queue, start, end, self._layout.filter(subscription), page=1), None):
            return True
        self._finished_to[subscription, queue] = end
        return False

    def _with_timers(
        self, subscriptions: Collection[Subscription], ends: dict[MessageQueue, int]
    ) -> list[Subscription]:
        for queue, end in ends.items():
            if queue.topic == self._layout.later_topic:
                self._read_timers(queue, end)
        expired_ms = (time.time() - NOTICE_SECONDS) * 1000
        self._arrived = {timer: due for timer, due in self._arrived.items() if due > expired_ms}
        # A notice outlasts the longest delay, so one that is gone was dropped with its timer, as between two tests.
        queues = {notice.queue for notice in self._pending.values()}
        firsts = {queue: self._topics.admin.min_offset(queue).result() for queue in queues}
        self._pending = {
            timer: notice
            for timer, notice in self._pending.items()
            if notice.due_ms > expired_ms and notice.offset >= firsts[notice.queue]
        }
        awaited = {notice.tag for notice in self._pending.values()}
        return [subscription for subscription in subscriptions if awaited.intersection(self._layout.tags(subscription))]

    def _read_timers(self, queue: MessageQueue, end: int) -> None:
        """Match each timer's notice with its delayed message. Either may be read first."""
        for message in self._topics.read(queue, self._timers_read_to.get(queue, 0), end):
            self._timers_read_to[queue] = message.offset + 1
            if timer := message.properties.get(TIMER):
                if message.tag != TIMER_NOTICE:
                    self._pending.pop(timer, None)
                    self._arrived[timer] = int_property(message, DUE_MS)
                elif timer not in self._arrived:
                    tag = message.properties.get(TIMER_TAG, "")
                    self._pending[timer] = _Notice(tag, int_property(message, DUE_MS), queue, message.offset)
        self._timers_read_to[queue] = end
