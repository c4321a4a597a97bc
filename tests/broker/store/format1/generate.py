"""Writes `folders.tar.xz`: a data folder after a clean stop, the same after a crash, and a backup of it.

It needs the last commit that wrote store format 1, with its tests, in place of this tree:

    git worktree add ../format1 36cd00d
    PYTHONPATH=../format1 python tests/broker/store/format1/generate.py
"""

import io
import tarfile
from pathlib import Path

from qmesh.broker import BrokerSettings, ExchangeDefinition, Format, NeutralMessage, Permission, hash_password
from qmesh.broker.store.records import Kind
from qmesh.broker.store.salvage import salvage
from qmesh.broker.store.segments import FORMAT_VERSION, read_checkpoint, read_header, segment_names
from qmesh.protocols.amqp010.server.codec import Amqp010Codec
from qmesh.protocols.amqp09.server.codec import AmqpCodec
from qmesh.protocols.amqp10.server.codec import Amqp10Codec
from qmesh.protocols.rocketmq.server.codec import RocketMQCodec
from qmesh.protocols.rocketmq.wire.codes import Request
from tests.protocols.rocketmq.harness import FrontTestCase

CODECS = dict(zip(Format, [AmqpCodec(), Amqp010Codec(), Amqp10Codec(), RocketMQCodec()], strict=True))
HOUR_MS = 3_600_000


class Writer(FrontTestCase):
    settings = BrokerSettings(segment_bytes=8000)

    def load_codec(self, format):
        return CODECS[format]

    def put(self, key, body, exchange="", format=Format.AMQP_0_9_1, host=None, **fields):
        message = CODECS[format].encode(NeutralMessage(body=body, exchange=exchange, routing_key=key, **fields))
        (host or self.host).publish(exchange, key, message)
        self.pump()

    def write_queues(self):
        self.host = self.broker.virtual_host("/")
        self.declare("formats")
        self.declare("ranked", max_priority=2)
        self.declare("counted", delivery_limit=5)
        self.declare("busy")
        self.exchange("front", "topic")
        self.exchange("back", "headers")
        self.exchange("later", "x-delayed-message", table={"x-delayed-type": "fanout"})
        topology = self.host.topology
        topology.bind("front", topology.exchange("back"), "order.#", {})
        topology.bind("back", self.declare("bound"), "", {"x-match": "all", "kind": "paid"})
        topology.bind("later", self.declare("due"), "", {})
        self.put("", b"delayed", "later", headers={"x-delay": HOUR_MS})
        for format in Format:
            self.put("formats", format.name.encode(), format=format, headers={"from": format.name})
            for _ in range(8):
                self.put("busy", bytes(1000))
        self.host.queues["busy"].purge()
        for priority in range(3):
            self.put("ranked", b"priority %d" % priority, priority=priority)
        self.put("counted", b"requeued")
        self.host.queues["counted"].requeue([self.get("counted")])

    def write_hosts_and_users(self):
        shop = self.broker.add_virtual_host("shop")
        shop.declare_queue("orders", self)
        self.put("orders", b"in the shop", host=shop)
        for is_deleted in (True, False):  # what was delayed in the first must not arrive in the second
            host = self.broker.add_virtual_host("reborn")
            table = {"x-delayed-type": "fanout"}
            host.topology.declare_exchange(ExchangeDefinition(name="later", type="x-delayed-message", table=table))
            host.topology.bind("later", host.declare_queue("due", self), "", {})
            if is_deleted:
                self.put("", b"orphan", "later", host=host, headers={"x-delay": HOUR_MS})
                self.broker.delete_virtual_host("reborn")
        self.broker.users.put("ann", password_hash=hash_password(b"hunter2"), secret_key="secret of ann", tags=["x"])
        self.broker.users.permit("ann", "shop", Permission("^a", "^b", "^c"))

    def write_topics(self):
        client = self.client
        for number in range(3):
            for tag in "ab":
                client.send(f"{tag}{number}".encode(), {"TAGS": tag})
        client.send(b"timed", {"TIMER_DELAY_MS": str(HOUR_MS)}, topic="timed")
        client.send(b"half", {"TRAN_MSG": "true", "PGROUP": "makers"}, topic="halves", f=4)
        client.send(b"broadcast", topic="read")
        self.broker.topics.get("read").partitions[0].mark_read(1)
        client.ask(Request.UPDATE_AND_CREATE_SUBSCRIPTIONGROUP, {"groupName": "patient", "retryMaxTimes": 40})
        client.commit(2, "patient")
        self.advance(20)
        old, new = self.connect(), self.connect()
        old.join(t="a")
        new.join(t="a || b")
        old.commit(0)
        old.pull(expression=None)
        old.commit(6)
        self.advance(0.5)

    def write_last_segment(self):
        """Every kind of record, for recovery to replay."""
        self.declare("gone")
        self.host.delete_queue("gone", self)
        self.host.declare_queue("transient", self, durable=False)
        self.declare("tail")
        for body in (b"settled", b"delivered", b"waiting"):
            self.put("tail", body)
        self.host.queues["tail"].settle([self.get("tail")])
        self.get("tail")
        self.advance(0.2)

    def log(self):
        return {name: bytes(self.disk.files[name].data) for name in segment_names(self.disk)}

    def folders(self):
        self.setUp()
        self.write_queues()
        self.write_hosts_and_users()
        self.write_topics()
        self.broker.store.pin(lambda pin: None)
        self.pump()
        backup = self.log()
        self.write_last_segment()
        crashed = self.log()
        crashed[max(crashed)] += b"a torn write"
        self.stop()
        last = salvage(self.disk, max(crashed))
        assert FORMAT_VERSION == 1 and read_header(self.disk, min(crashed)).packed
        assert {kind for *_, kind in last.records} == set(Kind)
        assert len([rows for rows in read_checkpoint(self.disk, last.segment).tables.values() if rows]) == 14
        clean = {name: bytes(file.data) for name, file in self.disk.files.items() if not name.startswith("aside/")}
        return {"clean": clean, "crashed": crashed, "backup": backup}


if __name__ == "__main__":
    with tarfile.open(Path(__file__).with_name("folders.tar.xz"), "w:xz") as archive:
        for folder, files in Writer().folders().items():
            for name, data in files.items():
                info = tarfile.TarInfo(f"{folder}/{name}")
                info.size = len(data)
                archive.addfile(info, io.BytesIO(data))
