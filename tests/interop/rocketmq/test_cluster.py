"""Several name servers and brokers under a Java producer with default retries."""

import collections
import contextlib
import functools

import psutil
import pytest
from click.testing import CliRunner

from qmesh.cli import main
from qmesh.client import Admin
from tests.support.apache_rocketmq import DRIVERS, ApacheBroker, ApacheNameServer
from tests.support.processes import wait_until
from tests.support.rocketmq_drivers import Console
from tests.support.server import QmeshProcess

BROKERS = ("broker-a", "broker-b")


class Traffic(Console):
    def __init__(self, *name_servers):
        super().__init__(DRIVERS / "Cluster.java", name_servers=name_servers)
        self.ask("send")

    def counts(self):
        """How many sends each broker has acknowledged."""
        lines = (line.split() for line in self.ask("counts").splitlines() if line.startswith("COUNT "))
        return collections.Counter({outcome: int(count) for _, outcome, count in lines})

    def flows_to(self, *brokers):
        before = self.counts()
        wait_until(lambda: all(self.counts()[name] > before[name] + 100 for name in brokers), f"sends to {brokers}")

    def ports_in_use(self):
        return {connection.raddr.port for connection in psutil.Process(self.pid).net_connections() if connection.raddr}

    def assert_nothing_lost_or_failed(self):
        answer = self.ask("consume")
        counts = self.counts()
        assert f"consumed {sum(counts[name] for name in BROKERS)}, failures []\n" in answer


def qmesh_broker(name, *name_servers):
    return QmeshProcess("--name", name, "--register", ",".join(name_servers), plugin="qmesh-broker", off=["amqp"])


def test_killing_a_name_server_and_a_broker_loses_nothing_and_sending_goes_on():
    with contextlib.ExitStack() as stack:
        name_servers = [stack.enter_context(QmeshProcess(plugin="qmesh-nameserver")) for _ in range(2)]
        addresses = [each.nameserver_address for each in name_servers]
        _, doomed = (stack.enter_context(qmesh_broker(name, *addresses)) for name in BROKERS)
        traffic = stack.enter_context(Traffic(*addresses))
        traffic.flows_to(*BROKERS)

        in_use = next(each for each in name_servers if each.port_of["nameserver"] in traffic.ports_in_use())
        in_use.kill()
        doomed.kill()
        traffic.flows_to("broker-a")

        doomed.start()
        traffic.flows_to(*BROKERS)
        in_use.start()  # A new Java consumer asks one name server at random, and fails to start if it is down.
        traffic.assert_nothing_lost_or_failed()


@pytest.fixture(scope="module")
def mixed_cluster():
    """An Apache broker and a qmesh broker, both registered with a name server of each kind."""
    with ApacheNameServer() as theirs, QmeshProcess(plugin="qmesh-nameserver") as ours:
        name_servers = {"apache": theirs.address, "qmesh": ours.nameserver_address}
        with ApacheBroker(*name_servers.values()) as apache, qmesh_broker("broker-b", *name_servers.values()):
            yield name_servers | {"apache broker": apache}


@pytest.mark.parametrize("name_server", ["apache", "qmesh"])
def test_qmesh_serves_beside_an_apache_broker(mixed_cluster, name_server):
    with Traffic(mixed_cluster[name_server]) as traffic:
        traffic.flows_to(*BROKERS)
        traffic.assert_nothing_lost_or_failed()


def test_the_doctor_names_a_topics_dead_broker(mixed_cluster):
    """Last, since it kills that broker."""
    url = f"rocketmq://{mixed_cluster['qmesh']}"
    doctor = functools.partial(CliRunner().invoke, main, ["doctor", url, "--topic", "orders"])
    with Admin(url) as admin:
        wait_until(lambda: {queue.broker_name for queue in admin.queues("TBW102").result()} == set(BROKERS), "both")
        admin.create_topic("orders").result()
        assert doctor().exit_code == 0
        mixed_cluster["apache broker"].kill()
        wait_until(lambda: len(admin.queues("orders").result()) == 4, "the route to shrink")
    result = doctor()
    assert (result.exit_code, "a broker that is down: broker-a" in result.output) == (1, True)
