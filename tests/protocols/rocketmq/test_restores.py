"""Consumers that outlive the broker's data: it is restored from a backup, or comes back empty."""

from qmesh.protocols.rocketmq.wire.codes import PullFlag, Request, Response
from qmesh.protocols.rocketmq.wire.fastjson import decode_body
from qmesh.protocols.rocketmq.wire.records import decode_records
from qmesh.testing import SimulatedDisk
from tests.broker.store.support import backup_of
from tests.protocols.rocketmq.harness import FrontTestCase, bodies_of

NEW = [b"%d" % number for number in range(50)]


class RestoreTestCase(FrontTestCase):
    def make_disk(self):
        return SimulatedDisk()

    def start_on(self, disk):
        self.kill()
        self.disk = disk
        self.start()

    def follow(self, offset, commits=True):
        """Pull as a running consumer does, until the broker has nothing more, and return the bodies."""
        bodies, flags = [], PullFlag.SUSPEND | PullFlag.COMMIT_OFFSET * commits
        for _ in range(10):
            if (response := self.client.pull(offset, flags=flags, commitOffset=offset)) is None:
                return bodies
            bodies += bodies_of(decode_records(response.body))
            offset = int(response.fields["nextBeginOffset"])
        raise AssertionError("the pulls make no progress")

    def lags(self):
        """As the core counts it, and as `mqadmin consumerProgress` does."""
        stats = self.client.ask(Request.GET_CONSUME_STATS, consumerGroup="g").body
        rows = decode_body(stats, dict)["offsetTable"].values()
        return self.broker.topics.get("t").lag("g"), sum(row["brokerOffset"] - row["consumerOffset"] for row in rows)


class BackupTests(RestoreTestCase):
    def restore(self, kept_count):
        """The backup has `kept_count` messages, of which the group has had none. Twenty more were lost."""
        self.client.update_topic()
        self.fill(kept_count)
        self.client.commit(0)
        backup = backup_of(self.disk)
        self.fill(20)
        self.start_on(backup)

    def test_a_consumer_that_was_ahead_of_the_backup_gets_every_new_message(self):
        self.restore(3)
        self.fill(50)
        self.assertEqual(self.follow(23), NEW)

    def test_so_does_one_whose_queue_was_empty_in_the_backup(self):
        self.restore(0)
        self.fill(50)
        self.assertEqual(self.follow(20), NEW)

    def test_a_waiting_pull_crosses_the_jump(self):
        self.restore(3)
        waiting = self.client.start_pull(23, flags=PullFlag.SUSPEND)
        self.connect().send(b"new")
        self.assertEqual(bodies_of(decode_records(self.client.response(waiting).body)), [b"new"])

    def test_a_group_reads_across_the_jump_and_its_lag_counts_messages(self):
        self.restore(3)
        self.assertEqual(self.lags(), (3, 3))
        self.fill(50)
        self.restart()
        self.assertEqual((self.lags(), self.broker.topics.get("t").published_count), ((53, 53), 50))
        self.assertEqual(self.follow(self.client.committed()), NEW[:3] + NEW)
        self.advance(1)
        self.assertEqual(self.lags(), (0, 0))

    def test_a_new_group_starts_at_the_first_message_of_a_topic_made_after_the_restore(self):
        self.start_on(backup_of(self.disk))
        self.fill(50)
        self.assertEqual(self.follow(self.client.committed()), NEW)


class SnapshotTests(RestoreTestCase):
    """The broker can't tell a snapshot of its disk from a crash, so its offsets don't jump."""

    def setUp(self):
        super().setUp()
        self.fill(5)
        self.client.commit(5)
        self.broker.topics.get("t").partitions[0].trim(3)
        self.restart()
        self.fill(50)

    def test_a_consumer_that_is_past_the_end_goes_back_to_its_groups_offset(self):
        self.assertEqual(self.follow(100), NEW)

    def test_so_does_one_that_new_messages_have_overtaken(self):
        self.client.commit(25)
        self.assertEqual(self.follow(25), NEW)

    def test_a_broadcast_consumer_goes_back_to_the_first_new_message(self):
        self.client.join(model="BROADCASTING", t="*")
        self.assertEqual(self.follow(25, commits=False), NEW)

    def test_a_broadcast_consumer_that_comes_much_later_keeps_its_offset(self):
        self.advance(301)
        self.client = self.connect()
        self.client.join(model="BROADCASTING", t="*")
        self.assertEqual(self.follow(25, commits=False), NEW[20:])

    def test_a_consumer_that_was_not_ahead_goes_on_where_it_was(self):
        self.assertEqual(self.follow(4), [b"4", *NEW])


class EmptyRestartTests(RestoreTestCase):
    def setUp(self):
        super().setUp()
        self.fill(20)
        self.assertEqual(len(self.follow(self.client.committed())), 20)
        self.start_on(SimulatedDisk())
        self.fill(50)

    def test_a_running_consumer_is_moved_to_the_first_message(self):
        self.assertEqual(self.follow(20), NEW)

    def test_so_is_a_broadcast_consumer(self):
        self.client.join(model="BROADCASTING", t="*")
        self.assertEqual(self.follow(20, commits=False), NEW)

    def test_an_old_offset_that_it_stores_first_skips_nothing(self):
        self.client.commit(20)
        self.assertEqual(self.client.pull(20, flags=PullFlag.SUSPEND).code, Response.PULL_OFFSET_MOVED)
        self.assertEqual(self.client.committed(), 0)

    def test_a_consumer_that_seeks_stays_where_it_chose(self):
        self.client.ask(Request.GET_MAX_OFFSET, topic="t", queueId=0)
        self.assertEqual(self.follow(20), NEW[20:])
