"""Commits that take many turns of the loop."""

import contextlib
from itertools import count

from qmesh.broker import AccessRefusedError, BlockedError, LimitError, TopicSettings, commits, settle
from qmesh.broker.commits import COMMITS
from qmesh.broker.repair.reconcile import reconcile
from qmesh.broker.session import transaction
from qmesh.broker.session.session import Session
from qmesh.broker.store.appender import Appender
from qmesh.broker.store.recovery import recover
from qmesh.broker.store.segments import Segments
from tests.broker.harness import CoreTestCase, message, numbered

RESULTS = numbered(10)


class Killed(BaseException):
    pass


class LargeCommitTests(CoreTestCase):
    def setUp(self):
        super().setUp()
        self.patch(transaction, "SMALL_COUNT_MAX", 3)
        self.patch(commits, "SLICE_COUNT", 3)

    def commit(self, exchange="amq.fanout", **arguments):
        """Start a commit that acks the job in `q`, and sends results to `a` and, by a hidden key, to `b`."""
        self.declare()
        self.host.topology.bind("amq.fanout", self.declare("a", **arguments), "", {})
        self.host.topology.bind("amq.direct", self.declare("b"), "hidden", {})
        self.host.topology.bind("amq.fanout", self.host.topology.exchange("amq.direct"), "", {})
        self.publish(b"job")
        job, self.session = self.get(), Session(self.broker, self.broker.users.guest)
        work = self.session.transaction()
        for result in map(message, RESULTS):
            result.extra_keys = ("hidden",)
            work.publish(exchange, "", result)
        work.on_commit(lambda: settle([job]))
        return work.commit()

    def once_decided(self, action):
        decide = commits.LargeCommit.decide

        def decide_and_act(*arguments):
            decide(*arguments)
            action()

        self.patch(commits.LargeCommit, "decide", decide_and_act)

    def outcome(self):
        self.restart()
        self.assertEqual(self.broker.store.table(COMMITS), {})
        self.assertEqual([each for each in self.broker.store.streams.values() if each.id > 5 and each.live_count], [])
        return self.drain(), self.drain("a"), self.drain("b")

    def test_a_crash_before_any_write_keeps_all_or_nothing(self):
        write, writes_left, outcomes = Appender.write, None, []

        def mortal_write(*arguments):
            nonlocal writes_left
            if writes_left is not None and (writes_left := writes_left - 1) < 0:
                raise Killed
            write(*arguments)

        self.patch(Appender, "write", mortal_write)
        for write_count in count():
            self.disk = self.make_disk()
            self.start()
            self.broker.store._log._unsynced_bytes_max = 100  # so that each step waits for a write of its own
            committed, writes_left = self.commit(), write_count
            with contextlib.suppress(Killed):
                self.pump()
                break
            self.kill()
            writes_left = 2  # and again, while the commit is being resumed
            with contextlib.suppress(Killed):
                self.start()
            writes_left = None
            self.crash()
            outcomes.append(self.outcome())
        writes_left = None
        self.successResultOf(committed)
        nothing, everything = ([b"job"], [], []), ([], RESULTS, RESULTS)
        self.assertEqual(self.outcome(), everything)
        self.assertEqual(outcomes, [nothing] * outcomes.count(nothing) + [everything] * outcomes.count(everything))
        self.assertGreaterEqual(min(outcomes.count(nothing), outcomes.count(everything)), 4)

    def test_a_session_that_closes_before_the_decision_rolls_back(self):
        self.commit()
        self.session.close()
        self.assertEqual(self.outcome(), ([b"job"], [], []))

    def test_a_session_that_closes_after_the_decision_does_not_stop_it(self):
        self.once_decided(lambda: self.session.close())
        self.commit()
        self.pump()
        self.assertEqual(self.host.queues["a"].waiting_count, len(RESULTS))
        self.assertEqual(self.outcome(), ([], RESULTS, RESULTS))

    def test_a_stop_after_the_decision_leaves_the_rest_for_the_next_start(self):
        self.once_decided(self.broker.close)
        committed = self.commit()
        self.pump()
        self.assertNoResult(committed)
        self.start()
        self.assertEqual(self.outcome(), ([], RESULTS, RESULTS))

    def test_a_queue_without_room_for_all_refuses_all(self):
        committed = self.commit(max_length=9, overflow="reject-publish")
        self.pump()
        self.failureResultOf(committed, LimitError)
        self.assertEqual(self.outcome(), ([b"job"], [], []))

    def test_a_queue_that_fills_after_the_decision_takes_the_messages_anyway(self):
        self.once_decided(lambda: self.host.publish("", "a", message(b"other")))
        self.commit(max_length=10, overflow="reject-publish")
        self.pump()
        self.assertEqual(self.outcome(), ([], [b"other", *RESULTS], RESULTS))

    def test_a_topic_that_closes_after_the_decision_takes_the_messages_anyway(self):
        topic = self.broker.topics.declare("t", TopicSettings(partition_count=1))
        self.once_decided(lambda: setattr(topic, "settings", TopicSettings(partition_count=1, is_writable=False)))
        committed = self.commit("qmesh.topic.t")
        self.pump()
        self.successResultOf(committed)
        self.assertEqual(topic.message_count, len(RESULTS))

    def test_a_disk_that_fills_before_the_decision_refuses_all(self):
        committed = self.commit()
        self.broker.alarm.update("the disk is full", False)
        self.pump()
        self.failureResultOf(committed, BlockedError)
        self.assertEqual(self.outcome(), ([b"job"], [], []))

    def test_after_the_decision_it_waits_until_the_store_has_room(self):
        self.once_decided(lambda: self.broker.store.set_shortage("too few replicas"))
        committed = self.commit()
        self.advance(1)
        self.assertNoResult(committed)
        self.broker.store.set_shortage(None)
        self.advance(1)
        self.successResultOf(committed)
        self.assertEqual(self.outcome(), ([], RESULTS, RESULTS))

    def test_the_right_is_needed_until_the_decision(self):
        def refuse(name):
            raise AccessRefusedError(name)

        committed = self.commit()
        self.patch(type(self.session.access), "check_publish", staticmethod(refuse))
        self.pump()
        self.failureResultOf(committed, AccessRefusedError)
        self.assertEqual(self.outcome(), ([b"job"], [], []))

    def test_it_goes_with_its_virtual_host(self):
        self.broker.add_virtual_host("other")
        self.once_decided(lambda: self.broker.delete_virtual_host("other"))
        work = Session(self.broker, self.broker.users.guest, "other").transaction()
        for body in RESULTS:
            work.publish("", "q", message(body))
        work.commit()
        self.pump()
        self.restart()
        self.assertEqual((list(self.broker.virtual_hosts), self.broker.store.table(COMMITS)), (["/"], {}))

    def test_a_repair_leaves_a_decided_commit_to_go_on(self):
        self.once_decided(self.broker.close)
        self.commit()
        self.pump()
        self.assertEqual(reconcile(recover(Segments(self.disk)).state), [])
        self.start()
        self.assertEqual(self.outcome(), ([], RESULTS, RESULTS))
