"""The HTTP side and a RocketMQ listener on one core, with small segments so that compaction has work."""

import json
from urllib.parse import urlencode

from qmesh.broker import BrokerSettings, TopicSettings
from qmesh.bus_names import ABOUT, LETTER, BusNames
from qmesh.protocols.rocketmq.server.server import RocketMQServer
from qmesh.protocols.rocketmq.wire.codes import Request
from tests.admin.harness import HttpTestCase
from tests.protocols.rocketmq.harness import Client

QUEUE = "/api/queues/%2F/q"
DEAD = "/api/queues/%2F/dead"


def bodies(items):
    return [item["body"].strip() for item in items]


def texts(count, start=0):
    return [str(number) for number in range(start, start + count)]


class InspectionTestCase(HttpTestCase):
    settings = BrokerSettings(segment_bytes=64 << 10)

    def start(self, **settings):
        super().start(**settings)
        self.rocketmq = RocketMQServer(self.broker)
        self.client = self.rocketmq_client()

    def rocketmq_client(self):
        return Client(self.rocketmq, self.loop, "127.0.0.1", None)

    def look(self, path, user="guest", **query):
        return self.get(f"{path}?{urlencode(query)}", user=user)

    def all_of(self, path, **query):
        items, cursor = [], ""
        while cursor is not None:
            page = self.look(path, cursor=cursor, **query)
            items, cursor = items + page["items"], page["cursor"]
        return items

    def fill(self, count, queue="q", size=0, start=0, **fields):
        for text in texts(count, start):
            self.put_message("", queue, text.ljust(size).encode(), **fields)

    def take(self, queue="q"):
        got = []
        self.host.queues[queue].get(got.append, self.fail)
        self.pump()
        return got[0]

    def take_all(self, queue="q"):
        return list(iter(lambda: self.take(queue), None))

    def work_off(self, queue="q"):
        self.host.queues[queue].settle(self.take_all(queue))
        self.pump()

    def reject_all(self, queue="q"):
        self.host.queues[queue].reject(self.take_all(queue))
        self.pump()

    def declare_with_dead_letters(self, name="q", **arguments):
        self.declare("dead")
        return self.declare(name, dead_letter_exchange="", dead_letter_routing_key="dead", **arguments)

    def fail_in_group(self, record, group="g", level=-1):
        fields = {"group": group, "offset": record.position, "delayLevel": level}
        self.assertEqual(self.client.ask(Request.CONSUMER_SEND_MSG_BACK, **fields).code, 0)

    def fail_in_handler(self, bus, handler, body, error="Reject: no"):
        """Store a dead letter as an event bus's worker does."""
        names, about = BusNames(bus), json.dumps({"handler": handler, "type": "paid", "attempts": 1, "error": error})
        for topic in names.later_topic, names.dead_topic:
            self.broker.topics.declare(topic, TopicSettings())
        letter = {"body": body, "tag": LETTER, "properties": {ABOUT: about}}
        self.ask("POST", f"/api/topics/{names.dead_topic}/send", letter)

    def compact(self):
        for _ in range(25):
            self.advance(1)
