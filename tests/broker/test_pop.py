"""POP in the core, through `Session.topics.pops`."""

import contextlib
import random
from unittest import mock

from twisted.internet.defer import CancelledError, Deferred

from qmesh.broker import AccessRefusedError, Broker, NotFoundError, PreconditionFailedError, Session
from qmesh.broker.groups import leases, pop_queue, pops
from qmesh.broker.groups.consumer_group import Member, TopicSubscription
from qmesh.broker.groups.leases import LEASE_PAGES
from qmesh.broker.groups.pop_queue import POP_OFFSETS
from qmesh.broker.groups.receipts import ReceiptHandle
from qmesh.broker.groups.settings import GroupSettings
from qmesh.broker.repair import repair
from qmesh.broker.topics.codec import MESSAGE_GROUP
from qmesh.broker.topics.errors import InvalidHandleError, StaleSubscriptionError
from qmesh.broker.topics.filters import EVERYTHING, parse_filter
from qmesh.broker.topics.settings import TopicSettings
from qmesh.discovery import Plugins
from qmesh.protocols.formats import FORMATS
from qmesh.protocols.rocketmq.server.payload import to_record
from tests.broker.harness import CoreTestCase


class Client:
    client_id, address, language, version, is_reading = "c", "here", "PYTHON", 0, True

    def members_changed(self, group):
        pass


def bodies(popped):
    return [to_record(each.message).body.decode() for each in popped]


class PopTestCase(CoreTestCase):
    def setUp(self):
        super().setUp()
        self.client = Client()
        self.topics.declare("t", TopicSettings(partition_count=1))

    def start(self):
        self.broker = Broker(self.loop, self.disk, Plugins(FORMATS), self.settings, self.now)
        self.topics = Session(self.broker, self.broker.users.guest).topics
        self.pops = self.topics.pops
        self.pump()

    def wait(self, result):
        result = Deferred.fromCoroutine(result) if not isinstance(result, Deferred) else result
        self.pump()
        return self.successResultOf(result)

    def send(self, *texts, topic="t", **options):
        for text in texts:
            self.topics.send(topic, str(text).encode(), **options)
        self.pump()

    def begin_pop(self, count_max=32, seconds=30, group="g", **options):
        return self.pops.pop(self.client, group, "t", count_max=count_max, invisible_ms=1000 * seconds, **options)

    def pop(self, *args, **options):
        return self.wait(self.begin_pop(*args, **options))

    def ack(self, *popped, group="g"):
        return self.wait(self.pops.ack(group, "t", [getattr(each, "handle", each) for each in popped]))

    @property
    def topic(self):
        return self.broker.topics.find("t")

    def dead_letters(self):
        letters = self.broker.topics.get("%DLQ%g")
        return [entry[1] for entry in self.result_of(letters.partitions[0].read, 0, 99, 1 << 20)] if letters else []


class InvisibilityTests(PopTestCase):
    def test_a_message_comes_back_until_it_is_acknowledged(self):
        self.send("a", "b", "c")
        a, b = self.pop(2)
        self.assertEqual((bodies([a, b]), a.attempt, self.ack(b)), (["a", "b"], 1, [True]))
        self.assertEqual(bodies(self.pop(seconds=60)), ["c"])
        self.advance(29.9)
        self.assertEqual(self.pop(), [])
        self.advance(0.1)
        (again,) = self.pop()
        self.assertEqual((bodies([again]), again.attempt), (["a"], 2))
        self.assertEqual(bodies(self.pop(group="other")), ["a", "b", "c"])

    def test_only_the_newest_handle_acknowledges_and_only_once(self):
        self.send("a")
        (first,) = self.pop()
        self.advance(30)
        self.assertEqual(self.ack(first), [False])
        (second,) = self.pop()
        handle = second.handle
        forged = [handle._replace(token=token) for token in (0, handle.token ^ 1)]
        forged += [handle._replace(queue_id=1), handle._replace(offset=1), handle._replace(is_retry=True)]
        forged += map(ReceiptHandle.parse, ["", "0-0-0", f" {handle}", f"{handle}-0", "x" * 10**6])
        self.assertEqual(set(self.ack(first, *forged) + self.ack(second, group="other")), {False})
        self.assertEqual(self.ack(ReceiptHandle.parse(str(handle)), second), [True, False])

    def test_a_change_of_invisibility_replaces_the_handle_unless_it_is_kept(self):
        self.send("a")
        (popped,) = self.pop()
        handle = self.wait(self.pops.change_invisibility("g", "t", popped.handle, 100_000))
        self.assertRaises(InvalidHandleError, self.pops.change_invisibility, "g", "t", popped.handle, 0)
        self.advance(99)
        self.assertEqual(self.wait(self.pops.change_invisibility("g", "t", handle, 5000, keep_handle=True)), handle)
        self.advance(4)
        self.assertEqual(self.pop(), [])
        waiting = self.begin_pop(wait_ms=500)
        self.wait(self.pops.change_invisibility("g", "t", handle, 0))
        self.assertEqual(bodies(self.wait(waiting)), ["a"])

    def test_bad_numbers_are_refused(self):
        for count, seconds in (0, 30), (1, 0), (1, 13 * 3600):
            self.assertRaises(PreconditionFailedError, self.begin_pop, count, seconds)

    def test_a_pop_takes_from_every_partition_or_from_one(self):
        self.topics.declare("t", TopicSettings(partition_count=4))
        self.send(*range(8))
        self.assertEqual(bodies(self.pop(index=2)), ["2", "6"])
        self.assertEqual(sorted(bodies(self.pop())), list("013457"))

    def test_a_filter_passes_over_any_number_of_messages(self):
        self.send(*range(1000), tag="no")
        self.send("a", tag="yes")
        self.assertEqual(self.ack(*self.pop(wanted=parse_filter("TAG", "yes"))), [True])
        self.assertEqual((self.topic.committed("g", 0), self.topic.lag("g")), (1001, 0))

    def test_a_new_filter_gets_what_only_it_wants_once_the_old_has_left(self):
        old, new = self.client, Client()
        for client, tag in (old, "x"), (new, "y"):
            self.topics.join("g", Member(client, {"t": TopicSubscription("TAG", tag)}))
        self.send("y", tag="y")
        self.send("x", tag="x")
        self.assertEqual(self.ack(*self.pop(wanted=parse_filter("TAG", "x"))), [True])
        self.client = new
        self.assertRaises(StaleSubscriptionError, self.begin_pop)
        self.topics.disconnect(old)
        self.assertEqual(bodies(self.pop(wanted=parse_filter("TAG", "y"))), ["y"])

    def test_a_pop_whose_messages_are_visible_again_does_not_take_them_twice(self):
        self.send("a")
        result = self.begin_pop(seconds=1)
        self.wall_offset += 1
        self.assertEqual([each.attempt for each in self.wait(result)], [1])
        self.assertEqual((self.dead_letters(), [each.attempt for each in self.pop()]), ([], [2]))


class LongPollingTests(PopTestCase):
    def test_the_pop_of_a_member_that_has_left_passes_over_nothing_that_the_next_filter_wants(self):
        old, new = self.client, Client()
        for client, tag in (old, "x"), (new, "y"):
            self.topics.join("g", Member(client, {"t": TopicSubscription("TAG", tag)}))
        left = self.begin_pop(wait_ms=15_000, wanted=parse_filter("TAG", "x"))
        self.topics.leave(old, "", "g")
        self.client = new
        waiting = self.begin_pop(wait_ms=15_000, wanted=parse_filter("TAG", "y"))
        self.send("y", tag="y")
        self.assertEqual((bodies(self.wait(waiting)), self.wait(left)), (["y"], []))

    def test_a_pop_from_before_its_member_changed_the_filter_passes_over_nothing(self):
        self.topics.join("g", Member(self.client, {"t": TopicSubscription("TAG", "x")}))
        before = self.begin_pop(wait_ms=15_000, wanted=parse_filter("TAG", "x"))
        self.topics.join("g", Member(self.client, {"t": TopicSubscription("TAG", "y")}))
        self.send("y", tag="y")
        self.assertEqual((bodies(self.pop(wanted=parse_filter("TAG", "y"))), self.wait(before)), (["y"], []))

    def test_the_pop_of_a_member_that_has_left_takes_nothing_from_the_others(self):
        for client in self.client, Client():
            self.topics.join("g", Member(client, {"t": TopicSubscription("TAG", "*")}))
        left = self.begin_pop(wait_ms=15_000)
        self.topics.leave(self.client, "", "g")
        self.send("a")
        self.assertEqual(self.wait(left), [])

    def test_one_turn_serves_few_large_pops(self):
        self.send(*range(3072))
        for _ in range(3):
            self.pop(1024, with_retries=False)
        waiting = [self.begin_pop(1024, wait_ms=60_000, with_retries=False) for _ in range(3)]
        self.wall_offset += 30
        self.topic.partitions[0].wake()
        self.assertEqual([each.called for each in waiting], [True, False, False])
        self.assertEqual([len(self.wait(each)) for each in waiting], [1024] * 3)

    def test_a_message_goes_to_the_pop_that_has_waited_longest(self):
        first, second = self.begin_pop(wait_ms=5000), self.begin_pop(wait_ms=5000)
        self.send("a")
        self.assertEqual(bodies(self.wait(first)), ["a"])
        self.advance(4.9)
        self.assertNoResult(second)
        self.advance(0.1)
        self.assertEqual(self.wait(second), [])

    def test_a_waiting_pop_gets_a_message_that_becomes_visible(self):
        self.send("a")
        self.pop(seconds=3)
        waiting = self.begin_pop(wait_ms=20_000)
        self.advance(3)
        self.assertEqual(bodies(self.wait(waiting)), ["a"])

    def test_pops_that_read_from_the_disk_at_once_share_the_messages(self):
        self.send(*range(100))
        self.restart()
        results = [self.begin_pop(2) for _ in range(60)]
        self.assertEqual(sorted(int(body) for each in results for body in bodies(self.wait(each))), list(range(100)))

    def test_what_a_cancelled_pop_took_counts_as_no_attempt(self):
        self.send("a")
        cancelled = self.begin_pop()
        self.topics.disconnect(self.client)
        self.failureResultOf(cancelled, CancelledError)
        self.assertEqual([each.attempt for each in self.pop()], [1])

    def test_a_client_that_does_not_read_gets_nothing(self):
        self.send("a")
        self.client.is_reading = False
        self.assertEqual(self.pop(wait_ms=1000), [])

    def test_waiting_for_a_message_takes_none(self):
        self.assertFalse(self.wait(self.pops.wait(self.client, "g", "t", None, 0)))
        waiting = self.pops.wait(self.client, "g", "t", None, 5000)
        self.send("a")
        self.assertEqual((self.wait(waiting), bodies(self.pop())), (True, ["a"]))

    def test_deleting_the_topic_ends_pops_and_leaves_nothing(self):
        self.send("a")
        (popped,) = self.pop(with_retries=False)
        waiting = self.begin_pop(wait_ms=5000, with_retries=False)
        self.advance(1)
        self.topics.delete("t")
        self.pump()
        self.failureResultOf(waiting, NotFoundError)
        self.assertEqual([len(self.broker.store.table(each)) for each in (LEASE_PAGES, POP_OFFSETS)], [0, 0])
        self.topics.declare("t", TopicSettings(partition_count=1))
        self.send("b")
        self.assertEqual((bodies(self.pop()), self.ack(popped)), (["b"], [False]))


class DeadLetterTests(PopTestCase):
    def setUp(self):
        super().setUp()
        self.topics.declare_group(GroupSettings("g", retry_max_times=2))
        self.send("a")

    def attempts(self, count):
        found = []
        for _ in range(count):
            found += [each.attempt for each in self.pop()]
            self.advance(30)
        return found

    def test_a_message_with_its_attempts_spent_is_a_dead_letter_that_can_be_replayed(self):
        self.assertEqual(self.attempts(5), [1, 2, 3])
        self.crash()
        (letter,) = self.dead_letters()
        self.assertEqual((to_record(letter).properties["RETRY_TOPIC"], self.topic.lag("g")), ("t", 0))
        self.broker.groups.retries.replay("g", letter)
        self.pump()
        (again,) = self.pop()
        self.assertEqual((bodies([again]), again.topic, again.attempt, self.ack(again)), (["a"], "t", 1, [True]))

    def test_many_dead_letters_take_several_turns(self):
        self.send(*range(1023))
        for _ in range(3):
            self.assertEqual(len(self.pop(1024)), 1024)
            self.advance(30)
        result = self.begin_pop(1024, index=0, with_retries=False)
        self.assertLess(self.broker.topics.find("%DLQ%g").message_count, 200)
        self.assertEqual((self.wait(result), self.topic.lag("g"), self.topic.committed("g", 0) > 0), ([], 0, True))
        self.assertEqual(self.broker.topics.find("%DLQ%g").message_count, 1024)

    def test_a_consumer_gives_a_message_up(self):
        (popped,) = self.pop()
        self.restart()
        first, second = (Deferred.fromCoroutine(self.pops.dead_letter("g", "t", popped.handle)) for _ in range(2))
        self.wait(first)
        self.failureResultOf(second, InvalidHandleError)
        self.assertEqual((len(self.dead_letters()), self.attempts(2)), (1, []))

    def test_a_dead_letter_that_cannot_be_stored_waits(self):
        self.topics.declare("%DLQ%g", TopicSettings(partition_count=1, write_count=0))
        self.assertEqual((self.attempts(5), self.dead_letters(), self.topic.lag("g")), ([1, 2, 3], [], 1))
        self.topics.declare("%DLQ%g", TopicSettings(partition_count=1))
        self.assertEqual((self.attempts(1), len(self.dead_letters())), ([], 1))


class OrderTests(PopTestCase):
    def setUp(self):
        super().setUp()
        self.topics.declare_group(GroupSettings("g", consume_message_orderly=True, retry_max_times=1))

    def send_ordered(self, *texts):
        for text in texts:
            self.send(text, properties={MESSAGE_GROUP: text[0]})

    def test_a_slow_message_holds_up_only_its_own_message_group(self):
        self.send_ordered(*[f"a{n}" for n in range(1000)], "b0", "b1")
        (slow,) = self.pop(1)
        for expected in "b0", "b1":
            popped = self.pop()
            self.assertEqual((bodies(popped), self.pop(), self.ack(*popped)), ([expected], [], [True]))
            self.crash()
        waiting = self.begin_pop(wait_ms=1000)
        self.ack(slow)
        self.assertEqual([(bodies([each]), each.attempt) for each in self.wait(waiting)], [(["a1"], 1)])

    @mock.patch.object(pops, "CLIENT_UNSYNCED_BYTES_MAX", 1)
    def test_a_client_takes_little_while_its_answers_wait_for_the_disk(self):
        self.send_ordered("a0", "b0", "c0")
        results = [self.begin_pop(1) for _ in range(3)]
        self.assertEqual(self.topic.partitions[0].unacknowledged_by("g"), 1)
        self.assertEqual([bodies(self.wait(each)) for each in results], [["a0"], ["b0"], ["c0"]])

    def test_the_next_message_follows_a_dead_letter(self):
        self.send_ordered("a0", "a1")
        for expected in "a0", "a0", "a1":
            self.assertEqual(bodies(self.pop()), [expected])
            self.advance(30)
        self.assertEqual(len(self.dead_letters()), 1)

    def test_messages_without_a_message_group_keep_the_order_of_their_partition(self):
        self.send("a", "b")
        self.assertEqual(bodies(self.pop()), ["a"])

    def test_order_holds_through_random_acknowledgements_timeouts_and_crashes(self):
        self.topics.declare_group(GroupSettings("g", consume_message_orderly=True, retry_max_times=10**6))
        draw, out = random.Random(1), []
        sent = [f"{draw.choice('aaabcdefgh')}{n}" for n in range(400)]
        self.send_ordered(*sent)
        while sent:
            for popped in self.pop(draw.randint(1, 8)):
                (body,) = bodies([popped])
                self.assertEqual(body, next(each for each in sent if each[0] == body[0]))
                out.append(popped)
            if out and self.ack(popped := out.pop(draw.randrange(len(out)))) == [True]:
                sent.remove(*bodies([popped]))
            self.assertEqual(self.topic.lag("g"), len(sent))
            if draw.random() < 0.03:
                draw.choice([self.crash, lambda: self.advance(20)])()
        self.assertEqual(
            (self.broker.groups.pops.queues.lease_weight, len(self.broker.store.table(LEASE_PAGES))), (0, 0)
        )


class StateTests(PopTestCase):
    def test_an_acknowledgement_is_answered_only_once_it_is_on_disk(self):
        self.send("a")
        result = self.pops.ack("g", "t", [each.handle for each in self.pop()])
        store, positions = self.broker.store, []
        result.addCallback(lambda _: positions.append((store.synced_position, self.topic.committed("g", 0))))
        before = store.position
        self.pump()
        self.assertEqual([(synced > before, offset) for synced, offset in positions], [(True, 1)])

    def test_leases_and_handles_survive_a_crash(self):
        self.send("a", "b", "c")
        a, b, _ = self.pop()
        self.ack(b)
        self.crash()
        self.assertEqual((self.pop(), self.ack(a, b)), ([], [True, False]))
        self.advance(30)
        self.assertEqual([(bodies([each]), each.attempt) for each in self.pop()], [(["c"], 2)])

    def test_the_handle_of_a_lease_that_a_crash_lost_acknowledges_nothing(self):
        self.send("a")
        (lost,) = self.pop()
        self.crash()
        (again,) = self.pop()
        self.assertEqual(self.ack(lost, again), [False, True])

    def test_the_oldest_unacknowledged_message_holds_off_retention(self):
        self.send(*range(5))
        popped = self.pop()
        self.ack(*popped[:2], *popped[3:])
        self.jump(73 * 3600)
        self.advance(10)
        self.assertEqual((self.topic.partitions[0].first, self.topic.lag("g"), bodies(self.pop())), (2, 1, ["2"]))

    def test_a_repair_that_may_have_lost_leases_loses_no_message(self):
        self.send("a", "b", "c")
        a, *_ = self.pop(seconds=3600)
        self.ack(a)
        self.send("damaged", "d")
        self.stop()
        for file in self.disk.files.values():
            file.data[:] = file.data.replace(b"damaged", b"DAMAGED")
        self.assertTrue(repair(self.disk).damage)
        self.start()
        self.assertEqual(bodies(self.pop()), ["b", "c", "d"])

    def test_a_purge_takes_the_leases_too(self):
        self.send(*range(5))
        self.pop(2, seconds=3600)
        self.topics.purge("t")
        self.advance(10)
        self.assertEqual((self.topic.lag("g"), len(self.broker.store.table(LEASE_PAGES))), (0, 0))

    def test_a_reset_voids_the_handles_and_starts_again(self):
        self.send("a", "b", "c")
        a, b, _ = self.pop()
        self.ack(b)
        self.wait(self.topics.reset("g", "t", time_ms=None, offset=1))
        self.assertEqual((self.ack(a), bodies(self.pop())), ([False], ["b", "c"]))

    @mock.patch.multiple(leases, _DELETES_AT_ONCE=1, _DELETES_PER_TURN=1)
    def test_a_reset_of_many_leases_holds_whether_or_not_a_crash_cuts_their_deletion_short(self):
        self.send(*range(200))
        for crashes in False, True:
            self.assertEqual(len(self.pop(200)), 200)
            self.advance(1)
            with mock.patch.object(leases.StalePages, "_delete_some") if crashes else contextlib.nullcontext():
                self.broker.groups.offsets.reset("g", {self.topic.partitions[0]: 0})
                self.assertEqual(len(self.broker.store.table(LEASE_PAGES)), 4)
                waiting = self.begin_pop(1, wait_ms=5000)
                self.advance(0.1)
            if crashes:
                self.assertNoResult(waiting)
                self.crash()
                waiting = self.begin_pop(1, wait_ms=5000)
            self.assertEqual([(bodies([each]), each.attempt) for each in self.wait(waiting)], [(["0"], 1)])
            self.advance(1)
            self.assertEqual((len(self.broker.store.table(LEASE_PAGES)), self.topic.lag("g")), (1, 200))
            self.wait(self.topics.reset("g", "t", time_ms=None, offset=0))

    def test_a_group_goes_from_pulling_to_popping_and_back(self):
        self.send(*range(6))
        self.topics.commit("g", "t", 0, 2)
        first, *_ = self.pop(3)
        self.ack(first)
        self.assertEqual((bodies([first]), self.topics.position("g", "t", 0)), (["2"], 3))
        self.topics.commit("g", "t", 0, 5)
        self.advance(30)
        self.assertEqual((self.topic.lag("g"), bodies(self.pop())), (1, ["5"]))

    def pull(self, offset, waits=True):
        options = {"wanted": EVERYTHING, "version": 0, "commit": None, "waits": waits}
        reader = self.topics.open_reader(self.client, "g", "t", 0, offset, **options)
        return [offset for offset, _ in self.result_of(reader.read, 32, 1 << 20)]

    def test_a_group_that_goes_back_to_pulling_does_not_repeat_what_it_acknowledged(self):
        self.send(*range(6))
        popped = self.pop(5)
        self.ack(popped[0], popped[2], popped[4])
        self.crash()
        self.assertEqual(self.pull(self.topics.position("g", "t", 0)), [1, 3, 5])

    def test_a_tool_a_broadcast_member_and_a_seek_pull_what_the_group_acknowledged(self):
        self.send(*range(3))
        self.ack(*self.pop()[1:])
        self.assertEqual(self.pull(0, waits=False), [0, 1, 2])
        self.topics.join("g", Member(self.client, {"t": TopicSubscription("TAG", "*")}, is_broadcast=True))
        self.assertEqual(self.pull(0), [0, 1, 2])
        self.topics.disconnect(self.client)
        self.restart()
        self.topics.look_up("t", 0)
        self.assertEqual(self.pull(0), [0, 1, 2])

    def test_a_tool_moves_a_stopped_group_back_with_a_commit_and_a_member_does_not(self):
        self.send(*range(3))
        self.ack(*self.pop())
        self.topics.commit("g", "t", 0, 0, is_routine=True)
        self.topics.join("g", Member(self.client, {"t": TopicSubscription("TAG", "*")}))
        self.topics.commit("g", "t", 0, 0)
        self.assertEqual(self.pop(), [])
        self.topics.disconnect(self.client)
        self.topics.commit("g", "t", 0, 1)
        self.assertEqual(bodies(self.pop()), ["1", "2"])

    def test_a_purge_drops_the_leases_of_many_partitions_over_several_turns(self):
        self.topics.declare("t", TopicSettings(partition_count=8))
        self.send(*range(8 * 256))
        while self.pop(1024):
            pass
        for partition in self.topic.partitions:
            partition.trim(255)
        queues = self.broker.groups.pops.queues
        queues.sweep()
        self.assertGreater(queues.lease_weight, 1024)
        self.pump()
        self.assertEqual(queues.lease_weight, 8)

    def test_a_full_page_takes_a_few_bytes_for_each_lease(self):
        self.send(*range(64))
        popped = self.pop(64)
        self.advance(1)
        self.crash()
        self.assertLess(len(*self.broker.store.table(LEASE_PAGES).values()), 5 * 64)
        self.assertEqual(self.ack(*popped), [True] * 64)

    def test_a_few_slow_messages_share_a_page(self):
        self.send(*range(1024))
        popped = self.pop(1024)
        for start in range(0, 1024, 64):
            self.ack(*popped[start + 1 : start + 64])
        self.assertEqual(len(self.broker.store.table(LEASE_PAGES)), 1)
        self.crash()
        self.advance(30)
        self.assertEqual(bodies(self.pop()), [str(n) for n in range(0, 1024, 64)])

    @mock.patch.multiple(pop_queue, LEASES_MAX=4, QUEUE_LEASES_MIN=2)
    def test_at_the_limit_a_greedy_group_waits_and_others_go_on(self):
        self.send(*range(10))
        held = self.pop(4)
        waiting = self.begin_pop(1, wait_ms=5000)
        self.assertEqual(bodies(self.pop(1, group="other")), ["0"])
        self.assertNoResult(waiting)
        self.ack(*held)
        self.assertEqual(bodies(self.wait(waiting)), ["4"])

    def test_a_disabled_group_is_refused(self):
        self.topics.declare_group(GroupSettings("g", consume_enable=False))
        self.assertRaises(AccessRefusedError, self.begin_pop)
