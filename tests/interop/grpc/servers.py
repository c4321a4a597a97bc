"""qmesh, and Apache's proxy with its broker, behind one face."""

import contextlib
import json
from typing import NamedTuple

from qmesh.protocols.rocketmq.wire.codes import Request
from qmesh.protocols.rocketmq.wire.frames import Command
from tests.support.apache_rocketmq import ApacheProxy, apache_rocketmq, ask
from tests.support.processes import LOOPBACK, free_port, wait_until
from tests.support.server import QmeshProcess


class Server(NamedTuple):
    grpc_address: str
    name_server: str
    broker: str
    pids: list[int]
    """Of the processes that carry messages."""

    @property
    def url(self):
        return f"rocketmq://{self.name_server}"

    def create(self, name, message_type="NORMAL", policy="CUSTOMIZED"):
        """A topic, and a group of the same name that retries once, as `mqadmin` makes them."""
        topic = {
            "topic": name,
            "defaultTopic": "TBW102",
            "perm": "6",
            "topicFilterType": "SINGLE_TAG",
            "order": "false",
        }
        topic |= {"readQueueNums": "4", "writeQueueNums": "4", "attributes": f"+message.type={message_type}"}
        group = {"groupName": name, "retryMaxTimes": 1, "consumeMessageOrderly": message_type == "FIFO"}
        group["groupRetryPolicy"] = {
            "type": policy,
            "customizedRetryPolicy": {"next": [1000] * 18},
            "exponentialRetryPolicy": {"initial": 1000, "max": 1000, "multiplier": 1},
        }
        for request in [
            Command(Request.UPDATE_AND_CREATE_TOPIC, topic),
            Command(Request.UPDATE_AND_CREATE_SUBSCRIPTIONGROUP, body=json.dumps(group).encode()),
        ]:
            assert b'"code":0,' in (response := ask(self.broker, request)), response
        route = Command(Request.GET_ROUTEINFO_BY_TOPIC, {"topic": name})
        wait_until(lambda: b'"code":0,' in ask(self.name_server, route), "the route")


@contextlib.contextmanager
def qmesh_server(*flags):
    with QmeshProcess(f"--grpc={(port := free_port())}", *flags, off=["amqp"]) as qmesh:
        yield Server(f"{LOOPBACK}:{port}", qmesh.nameserver_address, qmesh.broker_address, [qmesh.pid])


@contextlib.contextmanager
def apache_server(broker_settings, proxy_settings):
    with (
        apache_rocketmq(**broker_settings) as (name_server, broker),
        ApacheProxy(name_server.address, **proxy_settings) as proxy,
    ):
        yield Server(proxy.grpc_address, name_server.address, broker.address, [broker.pid, proxy.pid])
