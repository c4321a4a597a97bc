"""A blocking client that pops over remoting. qmesh's own client only pulls."""

import socket
from collections import defaultdict
from typing import NamedTuple

from qmesh.protocols.rocketmq.wire.bodies import BatchAck, BatchAcks
from qmesh.protocols.rocketmq.wire.codes import Request, Response
from qmesh.protocols.rocketmq.wire.fastjson import encode_body
from qmesh.protocols.rocketmq.wire.frames import Command, decode_commands, encode_command
from qmesh.protocols.rocketmq.wire.records import BatchEntry, Record, decode_records, encode_batch
from tests.support.processes import PATIENCE


class Popped(NamedTuple):
    record: Record
    token: int


class PopClient:
    """For one group and one topic, of which it makes `QUEUE_COUNT` queues. A lost connection is a `ConnectionError`."""

    QUEUE_COUNT = 4

    def __init__(self, address, group="g", topic="t"):
        host, port = address.split(":")
        self._socket = socket.create_connection((host, int(port)), PATIENCE)
        self._replies = self._socket.makefile("rb")
        self.group, self.topic = group, topic

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._replies.close()
        self._socket.close()

    def ask(self, code, body=b"", allowed=(), **fields):
        fields = {
            name: str(value) for name, value in {"consumerGroup": self.group, "topic": self.topic, **fields}.items()
        }
        self._socket.sendall(encode_command(Command(code, fields, body)))
        answers, size = [], self._replies.read(4)
        decode_commands(size + self._replies.read(int.from_bytes(size)), answers)
        if not answers:
            raise ConnectionError("the broker closed the connection")
        assert answers[0].code in (Response.SUCCESS, *allowed), answers[0].remark
        return answers[0]

    def declare_group(self, settings):
        self.ask(Request.UPDATE_AND_CREATE_SUBSCRIPTIONGROUP, encode_body(settings))

    def send(self, bodies, queue_id=0, properties_of=lambda body: ""):
        batch = encode_batch([BatchEntry(body, properties_of(body), 0) for body in bodies])
        fields = {
            "a": "p",
            "b": self.topic,
            "c": "TBW102",
            "d": self.QUEUE_COUNT,
            "e": queue_id,
            "f": 0,
            "g": 0,
            "h": 0,
        }
        self.ask(Request.SEND_BATCH_MESSAGE, batch, **fields)

    def pop(self, invisible_ms, count_max=32, wait_ms=0):
        fields = {"queueId": -1, "maxMsgNums": count_max, "invisibleTime": invisible_ms, "pollTime": wait_ms}
        answer = self.ask(Request.POP_MESSAGE, allowed=[Response.POLLING_TIMEOUT], **fields)
        return [Popped(record, int(answer.fields["reviveQid"])) for record in decode_records(answer.body)]

    def ack(self, popped):
        """Whether every handle was valid."""
        offsets, acks = defaultdict(list), []
        for record, token in popped:
            offsets[record.queue_id, token].append(record.queue_offset)
        for (queue_id, token), some in offsets.items():
            first = min(some)
            bits = sum(1 << offset - first for offset in some).to_bytes((max(some) - first) // 8 + 1, "little")
            acks.append(BatchAck(self.group, self.topic, queue_id, first, token, bits))
        answer = self.ask(Request.BATCH_ACK_MESSAGE, encode_body(BatchAcks(acks)), allowed=[Response.NO_MESSAGE])
        return answer.code == Response.SUCCESS

    def has_finished(self):
        """Whether the group's stored offsets are at the ends of the queues."""
        return all(
            self.ask(Request.QUERY_CONSUMER_OFFSET, queueId=index).fields["offset"]
            == self.ask(Request.GET_MAX_OFFSET, queueId=index).fields["offset"]
            for index in range(self.QUEUE_COUNT)
        )
