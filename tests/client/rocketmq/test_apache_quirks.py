"""What Apache's servers need of a client. tests/interop/client/isolated.py has the same cases on the real ones."""

from qmesh.client import BrokerError, InvalidMessageError, Message, PullConsumer, Verdict
from qmesh.events import BackendError, EventBus
from qmesh.protocols.rocketmq.wire.codes import Request, Response
from qmesh.protocols.rocketmq.wire.properties import decode_properties
from tests.client.rocketmq.contract import bodies, numbers, poll
from tests.client.rocketmq.fakes import refuse
from tests.client.rocketmq.test_consumers import PULL, SEND, SEND_BACK, ConsumerCase
from tests.support.processes import wait_until

VERSION_4_9, VERSION_5_3 = 409, 479


class Version4Tests(ConsumerCase):
    def setUp(self):
        super().setUp()
        self.a.apache_version = VERSION_4_9
        self.a.answers[Request.QUERY_CONSUMER_OFFSET] = lambda request: request.reply(fields={"offset": "0"})

    def delays_sent(self):
        sent = [decode_properties(send.text("i")) for send in self.a.requests[SEND]]
        return [{name: each[name] for name in each if "DELAY" in name or "TIMER" in name} for each in sent]

    def list_offsets(self, table):
        body = b'{"offsetTable":{%s}}' % table
        self.a.answers[Request.GET_ALL_CONSUMER_OFFSET] = lambda request: request.reply(body=body)

    def test_a_retrys_delay_becomes_the_first_level_that_is_no_shorter(self):
        self.push(lambda message: 1 / message.offset, retry_delay=600)
        wait_until(self.delays_sent, "the retry")
        self.assertEqual(self.delays_sent(), [{"DELAY": "14"}])

    def test_so_does_a_messages_delay(self):
        producer = self.producer()
        producer.send(Message("orders", "x", delay=1.5))
        producer.send(Message("orders", "x", delay=7200), order_key=0)
        producer.send(Message("orders", "x", deliver_at=0))
        self.assertRaisesRegex(InvalidMessageError, "2 hours", producer.send, Message("orders", "x", delay=7201))
        self.assertEqual(self.delays_sent(), [{"DELAY": "2"}, {"DELAY": "18"}, {}])

    def test_a_new_group_starts_last_although_the_broker_says_0(self):
        self.list_offsets(b'"orders@other":{0:0}')
        self.consumer(PullConsumer, start_from="last")
        self.assertEqual(self.a.committed, [3])

    def test_a_group_that_is_really_at_0_skips_nothing(self):
        self.list_offsets(b'"orders@g":{0:0}')
        self.assertEqual(bodies(poll(self.consumer(PullConsumer, start_from="last"), 3)), numbers(3))


class Version5Tests(ConsumerCase):
    def setUp(self):
        super().setUp()
        self.a.apache_version = VERSION_5_3

    def test_what_the_proxy_passes_on_names_its_broker(self):
        producer = self.producer(check_transaction=lambda _: Verdict.UNKNOWN)
        producer.send_in_transaction(Message("orders", "x"), lambda _: Verdict.COMMIT)
        self.push(lambda message: 1 / message.offset)
        wait_until(lambda: 4 in self.a.committed, "the commit")
        self.assertEqual(self.a.requests[SEND][0].text("n"), "a")
        for code in PULL, SEND_BACK, Request.UPDATE_CONSUMER_OFFSET, Request.END_TRANSACTION:
            self.assertEqual({request.text("bname") for request in self.a.requests[code]}, {"a"})

    def test_a_retry_that_was_stored_but_not_replicated_is_not_stored_again(self):
        self.a.answers[SEND_BACK] = refuse(Response.SYSTEM_ERROR, "FLUSH_SLAVE_TIMEOUT")
        self.push(lambda message: 1 / message.offset)
        wait_until(lambda: 3 in self.a.committed, "the commit")
        self.assertEqual((len(self.a.requests[SEND_BACK]), self.a.requests[SEND]), (1, []))

    def test_a_group_that_the_broker_will_not_create_fails_the_start(self):
        self.a.answers[PULL] = refuse(Response.SUBSCRIPTION_GROUP_NOT_EXIST)
        self.assertRaisesRegex(BrokerError, "updateSubGroup -g g,", self.consumer, PullConsumer)
        self.names.topics |= {f"qmesh-{kind}-shop" for kind in ("events", "later", "dead")}
        bus = EventBus(self.url, "shop")
        self.addCleanup(bus.close)
        for name in ("mail", "count"):
            bus.handler("like", name=name)(print)
        groups = r"groups qmesh-dead-shop, shop-count-like-\w+, shop-mail-like-\w+$"
        self.assertRaisesRegex(BackendError, groups, bus.start)
