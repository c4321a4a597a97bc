import random

from qmesh.broker.runtime.history import DAY_MS, HOUR_MS, MINUTE_MS
from qmesh.broker.runtime.throughput import Throughput, start_of
from qmesh.protocols.rocketmq.wire.codes import Request
from qmesh.protocols.rocketmq.wire.fastjson import decode_body
from qmesh.testing import TestCase
from tests.protocols.rocketmq.harness import FrontTestCase


class ThroughputTests(TestCase):
    def test_it_is_exact_for_every_span_and_stays_small(self):
        chance, counted, added, now_ms = random.Random(1), Throughput(), [], 0
        for _ in range(1000):
            now_ms += chance.randrange(chance.choice([100, 20_000, 20_000, 20_000, HOUR_MS]))
            counted.add(now_ms, 2, 10)
            added.append(now_ms)
            asked_ms = now_ms + chance.randrange(2 * MINUTE_MS)
            span_ms = chance.choice([10_000, MINUTE_MS, 10 * MINUTE_MS, HOUR_MS, DAY_MS])
            start_ms = start_of(span_ms, asked_ms)
            times = sum(each >= start_ms for each in added)
            self.assertEqual(counted.since(start_ms), (times, 2 * times, 10 * times))
            self.assertLess(len(counted._marks), 4 * 60)
        self.assertGreater(now_ms, 2 * DAY_MS)


class StatisticsTests(FrontTestCase):
    def status(self, *names):
        table = decode_body(self.client.ask(Request.GET_BROKER_RUNTIME_INFO).body, dict)["table"]
        return [table[name] for name in names]

    def stats(self, name, key):
        response = self.client.ask(Request.VIEW_BROKER_STATS_DATA, statsName=name, statsKey=key)
        return response.code or [each["sum"] for each in decode_body(response.body, dict).values()]

    def test_rates_fall_as_their_spans_pass(self):
        self.fill(6)
        self.client.pull()
        self.client.pull(6)
        self.advance(60)
        rates = self.status("putTps", "getTransferredTps", "getFoundTps", "getTotalTps")
        self.assertEqual(rates, ["0.000 0.100 0.100"] * 2 + ["0.000 0.017 0.017", "0.000 0.033 0.033"])
        self.advance(10)
        self.assertEqual(self.stats("TOPIC_PUT_NUMS", "t"), [0, 6, 6])

    def test_pops_count_like_pulls_and_a_deleted_group_is_forgotten(self):
        self.fill(3)
        fields = {"topic": "t", "queueId": 0, "maxMsgNums": 2, "invisibleTime": 1000, "initMode": 0}
        self.client.ask(Request.POP_MESSAGE, consumerGroup="g", **fields)
        self.assertEqual(self.stats("GROUP_GET_NUMS", "t@g"), [2, 2, 2])
        self.client.ask(Request.DELETE_SUBSCRIPTIONGROUP, groupName="g")
        self.assertEqual((self.stats("GROUP_GET_NUMS", "t@g"), self.broker.topics.get("t").gets), (1, {}))

    def test_the_totals_are_noted_at_midnight(self):
        names = "msgPutTotalYesterdayMorning", "msgPutTotalTodayMorning", "msgPutTotalTodayNow"
        for count in 1, 2:
            self.fill(count)
            self.pass_time(24 * 3600)
            self.advance(10)
        self.fill(4)
        self.assertEqual(self.status(*names), ["1", "3", "7"])

    def test_the_disk_is_the_stores(self):
        self.fill(1)
        self.advance(1)
        free_bytes, total_bytes = self.disk.space()
        ratio, end = self.status("commitLogDiskRatio", "commitLogMaxOffset")
        self.assertEqual((float(ratio), int(end)), (1 - free_bytes / total_bytes, self.broker.store.position))
