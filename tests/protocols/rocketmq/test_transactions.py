from qmesh.protocols.rocketmq.wire.codes import Request
from qmesh.protocols.rocketmq.wire.frames import Command
from qmesh.protocols.rocketmq.wire.ids import decode_offset_id
from qmesh.protocols.rocketmq.wire.records import decode_records
from tests.protocols.rocketmq.harness import FrontTestCase, bodies_of

COMMIT, ROLL_BACK, UNKNOWN = 8, 12, 0
CHECK = Request.CHECK_TRANSACTION_STATE


class TransactionTests(FrontTestCase):
    def prepare(self, body=b"half", **properties):
        sent = self.client.send(body, {"TRAN_MSG": "true", "PGROUP": "makers"} | properties, f=4).fields
        position = str(decode_offset_id(sent["msgId"])[1])
        return {"producerGroup": "makers", "commitLogOffset": position, "tranStateTableOffset": sent["queueOffset"]}

    def end(self, half, verdict):
        return self.client.ask(Request.END_TRANSACTION, commitOrRollback=verdict, **half)

    def test_only_a_commit_shows_the_message(self):
        kept, dropped = self.prepare(b"kept"), self.prepare(b"dropped")
        self.end(kept, UNKNOWN)
        self.assertEqual(self.client.records(), [])
        self.assertEqual((self.end(dropped, ROLL_BACK).code, self.end(kept, COMMIT).code), (0, 0))
        self.advance(40)
        self.assertEqual(self.client.requests(CHECK), [])
        [record] = self.client.records()
        self.assertEqual((record.body, record.sys_flag, record.properties.get("TRAN_MSG")), (b"kept", COMMIT, None))

    def test_only_the_first_verdict_counts_even_after_a_crash(self):
        half = self.prepare()
        verdicts = [half | {"commitOrRollback": str(verdict)} for verdict in (COMMIT, COMMIT, ROLL_BACK)]
        self.client.write(*(Command(Request.END_TRANSACTION, fields) for fields in verdicts))
        self.crash()
        self.assert_refused(self.end(half, COMMIT), 604, "settled")
        self.assertEqual(bodies_of(self.client.records()), [b"half"])

    def test_half_and_delayed_messages_count_toward_a_quota(self):
        self.broker.virtual_host("/").set_limits({"max-stored-bytes": 1500})
        half = self.prepare(bytes(1000))
        self.assertEqual(self.client.send(bytes(1000), {"DELAY": "5"}).code, 0)
        self.assert_refused(self.client.send(b"more"), 1, "stored bytes limit in vhost '/'")
        self.crash()
        self.assert_refused(self.client.send(b"more"), 1, "stored bytes limit in vhost '/'")
        self.end(half, ROLL_BACK)
        self.assertEqual(self.client.send(b"more").code, 0)

    def test_a_verdict_must_match_its_message(self):
        half = self.prepare()
        self.assert_refused(self.end(half | {"producerGroup": "others"}, COMMIT), 604, "others")
        self.assert_refused(self.end(half | {"tranStateTableOffset": 9}, COMMIT), 604, "offset")
        self.assert_refused(self.end(half, 5), 1, "commitOrRollback")
        self.assertEqual(self.client.records(), [])

    def test_checks_start_at_the_age_that_the_producer_chose(self):
        self.prepare(b"default")
        self.prepare(b"patient", CHECK_IMMUNITY_TIME_IN_SECONDS="20")
        for seconds, bodies in ((5.9, []), (0.2, [b"default"]), (13.8, []), (0.2, [b"patient"])):
            self.advance(seconds)
            self.assertEqual([decode_records(each.body)[0].body for each in self.client.requests(CHECK)], bodies)

    def test_another_producer_of_the_group_is_asked_after_a_crash(self):
        self.prepare()
        self.crash()
        self.client.produce_for()
        self.advance(31)
        [check] = self.client.requests(CHECK)
        [record] = decode_records(check.body)
        self.assertEqual((record.topic, record.properties["PGROUP"]), ("t", "makers"))
        self.end(check.fields | {"producerGroup": "makers"}, COMMIT)
        self.assertEqual(bodies_of(self.client.records()), [b"half"])

    def test_the_sender_is_asked_for_as_long_as_it_answers(self):
        other = self.connect()
        other.produce_for()
        half, counts = self.prepare(), []
        for answers in (True, True, True, False, False, False):
            other.produce_for()
            self.client.produce_for()
            self.advance(30)
            counts.append((len(self.client.requests(CHECK)), len(other.requests(CHECK))))
            if answers:
                self.end(half, UNKNOWN)
        self.assertEqual(counts, [(1, 0)] * 4 + [(0, 1), (1, 0)])

    def test_one_that_is_never_settled_is_kept_for_the_operator(self):
        self.restart(transaction_checks_max=2)
        half = self.prepare()
        self.advance(70)
        self.assertEqual(len(self.client.requests(CHECK)), 2)
        self.assertEqual((self.end(half, COMMIT).code, self.client.records()), (604, []))
        [record] = self.client.records(topic="TRANS_CHECK_MAX_TIME_TOPIC")
        self.assertEqual((record.body, record.properties["REAL_TOPIC"]), (b"half", "t"))
        self.assertIn("2 checks brought no verdict", self.logged())

    def test_a_commit_to_a_deleted_topic_is_kept_too(self):
        half = self.prepare()
        self.client.ask(Request.DELETE_TOPIC_IN_BROKER, topic="t")
        self.assertEqual(self.end(half, COMMIT).code, 0)
        self.assertEqual(bodies_of(self.client.records(topic="TRANS_CHECK_MAX_TIME_TOPIC")), [b"half"])
