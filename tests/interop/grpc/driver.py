"""Apache's Python SDK behind the commands that sdks.py describes. Importing it writes to the home folder."""

import os
import sys
from collections import deque

import rocketmq
from rocketmq.v5.util import Misc

Misc.get_local_ip = staticmethod(lambda: "127.0.0.1")  # The SDK's own opens a socket towards a public address.


class Driver(rocketmq.TransactionChecker, rocketmq.MessageListener):
    def __init__(self):
        self._received = {}
        self._pushed = deque()

    def check(self, message):
        return rocketmq.TransactionResolution.COMMIT

    def consume(self, message):
        self._pushed.append(self._describe(message))
        return rocketmq.ConsumeResult.FAILURE if message.body.startswith(b"bad") else rocketmq.ConsumeResult.SUCCESS

    def _describe(self, message):
        self._received[message.message_id] = message
        body = "corrupted" if message.corrupted else message.body.decode()
        parts = [message.message_id, body, message.tag, ",".join(message.keys), message.message_group]
        return "|".join(
            str(each or "") for each in [*parts, message.properties.get("colour"), message.delivery_attempt]
        )

    def configure(self, endpoints, tls=None, user="", secret=""):
        credentials = rocketmq.Credentials(user, secret)
        self._configuration = rocketmq.ClientConfiguration(endpoints, credentials, request_timeout=20)
        self._tls = {"tls_enable": tls == "true"} if tls else {}

    def producer(self, topic):
        self._producer = rocketmq.Producer(self._configuration, (topic,), self, **self._tls)
        self._producer.startup()

    def send(self, topic, body, tag=None, key=None, colour=None, group=None, due=None, verdict=None):
        message = rocketmq.Message()
        message.topic, message.body = topic, body.encode()
        optional = {"tag": tag, "keys": key, "message_group": group, "delivery_timestamp": due and int(due)}
        for name in filter(optional.get, optional):
            setattr(message, name, optional[name])
        if colour:
            message.add_property("colour", colour)
        transaction = verdict and self._producer.begin_transaction()
        receipt = self._producer.send(message, transaction)
        if verdict in ("commit", "rollback"):
            getattr(transaction, verdict)()
        return f"{receipt.message_id}|{receipt.recall_handle or ''}"

    def recall(self, topic, handle):
        return self._producer.recall_message(topic, handle)

    def simple(self, group, topic, tags):
        subscriptions = {topic: rocketmq.FilterExpression(tags)}
        self._consumer = rocketmq.SimpleConsumer(self._configuration, group, subscriptions, 1, **self._tls)
        self._consumer.startup()

    def receive(self, seconds):
        return "\n".join(map(self._describe, self._consumer.receive(32, int(seconds)) or ()))

    def ack(self, id):
        self._consumer.ack(self._received[id])

    def hide(self, id, seconds):
        self._consumer.change_invisible_duration(self._received[id], int(seconds))

    def push(self, group, topic, tags):
        subscriptions = {topic: rocketmq.FilterExpression(tags)}
        rocketmq.PushConsumer(self._configuration, group, self, subscriptions, **self._tls).startup()

    def pushed(self):
        return "\n".join(self._pushed.popleft() for _ in range(len(self._pushed)))


if __name__ == "__main__":
    driver = Driver()
    for command, *pairs in map(str.split, sys.stdin):
        try:
            print(getattr(driver, command)(**dict(pair.split("=", 1) for pair in pairs)) or "")
        except Exception as error:
            print("ERROR", error)
        print("END OF COMMAND", flush=True)
    os._exit(0)  # The SDK's threads would keep the process.
