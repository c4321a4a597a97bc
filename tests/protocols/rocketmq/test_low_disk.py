"""On a low disk a topic's messages go early, but only those that somebody has received."""

from qmesh.broker import BrokerSettings, MemoryDisk
from qmesh.protocols.rocketmq.wire.codes import Request
from tests.protocols.rocketmq.harness import FrontTestCase, bodies_of


class LowDiskTests(FrontTestCase):
    settings = BrokerSettings(disk_reserve_bytes=4 << 20)

    def make_disk(self):
        return MemoryDisk(16 << 20)

    def setUp(self):
        super().setUp()
        for tag in "abcabc":
            self.client.send(tag.encode(), {"TAGS": tag})

    def consume(self, group, expression, **fields):
        self.client.commit(int(self.client.pull(0, "t", group, expression, **fields).fields["nextBeginOffset"]), group)

    def kept(self):
        """What the topic has after some time on a low disk."""
        self.disk.delete("filler")
        self.disk.allocate("filler", self.disk.space().free_bytes - (3 << 20))
        self.advance(25)
        self.assert_refused(self.client.send(), 14, "nearly full")
        partition = self.broker.topics.get("t").partitions[0]
        return b"".join(bodies_of(self.client.records(partition.first, group="TOOLS_CONSUMER")))

    def test_what_every_group_has_received_goes(self):
        self.consume("g", "*")
        self.consume("slow", "*", maxMsgNums=4)
        self.assertEqual(self.kept(), b"bc")

    def test_what_every_filter_passed_over_stays_for_its_retention(self):
        self.consume("g", "a")
        self.consume("h", "TAGS = 'b'", expressionType="SQL92")
        self.crash()
        self.assertEqual(self.kept(), b"cc")
        self.pass_time(73 * 3600)
        self.assertEqual(self.kept(), b"")

    def test_a_message_stays_until_every_group_has_passed_it(self):
        self.consume("g", "a")
        self.client.commit(1, "slow")
        self.assertEqual(self.kept(), b"bcabc")

    def test_what_a_reset_skipped_stays(self):
        self.consume("g", "*", maxMsgNums=2)
        self.client.ask(Request.INVOKE_BROKER_TO_RESET_OFFSET, topic="t", group="g", timestamp=-1, isForce="true")
        self.assertEqual((self.client.committed(), self.kept()), (6, b"cabc"))
