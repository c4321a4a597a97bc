"""Our etcd client against Debian's etcd-server."""

import socket
import ssl
import time
from base64 import b64encode
from types import SimpleNamespace

import pytest
from twisted.trial.unittest import SynchronousTestCase

from qmesh.broker.store import Workers
from qmesh.replication.etcd import EtcdCoordinator, EtcdSettings
from qmesh.replication.interfaces import CoordinatorError, KeyValue
from tests.replication.coordinator_contract import CoordinatorContract
from tests.support.certificates import Certificates
from tests.support.etcd import Etcd
from tests.support.processes import LOOPBACK, free_port

AT_ONCE = SimpleNamespace(execute=lambda task, *args: task(*args))
PUT = {"state": KeyValue(b"x")}


def client(*urls, prefix="/qmesh/test/", **settings):
    return EtcdCoordinator(EtcdSettings(urls=urls, prefix=prefix, **settings), Workers(*[AT_ONCE] * 4), AT_ONCE)


def result(deferred):
    return SynchronousTestCase().successResultOf(deferred)


def error(deferred):
    return SynchronousTestCase().failureResultOf(deferred, CoordinatorError).getErrorMessage()


@pytest.fixture(scope="module")
def etcd():
    with Etcd() as server:
        yield server


class EtcdContractTests(CoordinatorContract, SynchronousTestCase):
    wait = staticmethod(time.sleep)  # etcd's clock can't be faked

    @pytest.fixture(autouse=True)
    def connect(self, etcd, request):
        self.coordinator = client(etcd.url, prefix=f"/{request.node.name}/")
        yield
        self.coordinator.close()


def test_sets_whose_names_begin_alike_see_nothing_of_each_other(etcd):
    result(client(etcd.url, prefix="/qmesh/c/broker-a2/").transact({}, PUT))
    assert result(client(etcd.url, prefix="/qmesh/c/broker-a/").range()) == {}


def test_it_passes_over_a_refusing_and_a_silent_endpoint(etcd):
    with socket.create_server((LOOPBACK, 0)) as silent:
        urls = f"http://{LOOPBACK}:{free_port()}", f"http://{LOOPBACK}:{silent.getsockname()[1]}", etcd.url
        assert result(client(*urls).transact({}, PUT))


def test_an_outage_names_the_endpoint_and_a_restart_goes_unnoticed():
    with Etcd() as etcd:
        coordinator = client(etcd.url)
        result(coordinator.transact({}, PUT))
        etcd.kill()
        etcd.start()
        assert list(result(coordinator.range())) == ["state"]
        etcd.kill()
        assert f"etcd can't be reached ({etcd.url}: Connection refused): start it" in error(coordinator.range())


def test_it_logs_in_and_again_when_etcd_has_forgotten_its_token():
    with Etcd() as etcd:
        keys = {"key": b64encode(b"/qmesh/").decode(), "range_end": b64encode(b"/qmesh0").decode()}
        for name in ("root", "qmesh"):
            etcd.post("auth/user/add", name=name, password="secret")
            etcd.post("auth/role/add", name=name)
            etcd.post("auth/user/grant", user=name, role=name)
        etcd.post("auth/role/grant", name="qmesh", perm={"permType": "READWRITE", **keys})
        etcd.post("auth/enable")
        coordinator = client(etcd.url, user="qmesh", password="secret")
        lease = result(coordinator.grant(60))
        assert result(coordinator.transact({}, {"leader": KeyValue(b"a", lease=lease)}))
        etcd.kill()
        etcd.start()
        assert result(coordinator.renew(lease))
        assert list(result(coordinator.range())) == ["leader"]
        assert "set etcd_user and etcd_password" in error(client(etcd.url).range())
        assert "check etcd_user and etcd_password" in error(client(etcd.url, user="qmesh", password="no").range())
        elsewhere = client(etcd.url, prefix="/other/", user="qmesh", password="secret")
        assert "read and write on /other/" in error(elsewhere.range())


def test_each_end_checks_the_others_certificate(tmp_path):
    certificates = Certificates(tmp_path)
    with Etcd(certificates=certificates) as etcd:
        tls = ssl.create_default_context(cafile=certificates.ca)
        assert "its certificate is not trusted" in error(client(etcd.url).range())
        assert "TLS settings" in error(client(etcd.url, tls=tls).range())
        tls.load_cert_chain(*certificates.client("qmesh"))
        assert result(client(etcd.url, tls=tls).transact({}, PUT))
