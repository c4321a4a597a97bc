import random

from qmesh.client import MessageQueue, ReceivedMessage
from qmesh.client.rocketmq.inbox import Inbox, QueueBuffer
from qmesh.protocols.rocketmq.wire.records import Record
from qmesh.testing import TestCase


def offsets(messages):
    return [message.offset for message in messages]


class InboxTests(TestCase):
    def make(self, count_max=100, bytes_max=10**6, ordered=False):
        self.now, self.changes = 0, []
        self.inbox = Inbox(count_max, bytes_max, ordered, lambda: self.now)
        return self.inbox

    def fill(self, wanted, queue_id=0, size=1, next_offset=None):
        buffer = QueueBuffer(MessageQueue("t", "b", queue_id), wanted[0], lambda: self.changes.append(queue_id))
        self.inbox.add(buffer)
        messages = [ReceivedMessage(Record("t", bytes(size), queue_offset=at), buffer.queue, "t") for at in wanted]
        self.inbox.fill(buffer, messages, next_offset or wanted[-1] + 1)
        return buffer

    def test_the_position_is_the_first_unfinished_offset_in_any_order_of_finishing(self):
        for seed in range(20):
            chance, inbox = random.Random(seed), self.make()
            buffer = self.fill(sorted(chance.sample(range(100), 30)), next_offset=120)
            unfinished = inbox.take(30)
            chance.shuffle(unfinished)
            while unfinished:
                inbox.finish([unfinished.pop()] * 2)
                self.assertEqual(inbox.position(buffer), min(offsets(unfinished), default=120))

    def test_queues_take_turns(self):
        inbox = self.make()
        self.fill([0, 1, 2]), self.fill([10, 11], queue_id=1)
        self.assertEqual([inbox.take()[0].offset for _ in range(5)], [0, 10, 1, 11, 2])

    def test_room_returns_when_half_of_the_count_or_the_bytes_is_free(self):
        for bounds in [{"count_max": 4}, {"bytes_max": 40}]:
            inbox = self.make(**bounds)
            buffer = self.fill(range(4), size=10)
            self.assertEqual(inbox.room(buffer), 0)
            inbox.take_finished(1)
            self.assertEqual(self.changes, [])
            inbox.take_finished(1)
            self.assertEqual((self.changes, inbox.room(buffer) > 0), ([0], True))

    def test_an_ordered_queue_waits_for_its_message_its_retry_and_its_lease(self):
        inbox = self.make(ordered=True)
        buffer = self.fill([0, 1])
        inbox.lease(buffer, 30)
        (first,) = inbox.take(2)
        inbox.suspend(first)
        self.assertEqual(inbox.take(), [])
        arrival = inbox.arrival()
        inbox.resume(first)
        self.assertEqual((arrival.done(), inbox.take_finished(2)), (True, [first]))
        self.now = 30
        self.assertEqual(inbox.take(), [])
        inbox.lease(buffer, 60)
        self.assertEqual(offsets(inbox.take()), [1])

    def test_a_message_from_before_a_seek_does_not_finish_its_second_coming(self):
        inbox = self.make()
        buffer = self.fill([0])
        (old,) = inbox.take()
        inbox.restart(buffer, 0)
        inbox.fill(buffer, [ReceivedMessage(old.record, old.queue, "t")], 1)
        self.assertFalse(inbox.holds(old))
        inbox.finish([old])
        self.assertEqual(inbox.position(buffer), 0)

    def test_a_removed_queue_keeps_its_place_and_reports_when_it_is_idle(self):
        inbox = self.make()
        buffer = self.fill([0, 1, 2])
        taken = inbox.take()
        inbox.remove(buffer)
        self.assertEqual((inbox.take(), self.changes), ([], []))
        inbox.finish(taken)
        self.assertEqual((inbox.position(buffer), self.changes), (1, [0]))
