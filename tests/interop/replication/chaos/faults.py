"""Each fault is a context manager that takes the nodes and a victim, and mends on the way out what it broke."""

import os
import shutil
import signal
from contextlib import ExitStack, contextmanager

from tests.interop.replication.three_machines import HOSTS, ThreeMachines, ask, leader, wait_for_sync

_SETTINGS = {
    "QMESH_REPLICATION_SECRET": "a secret for the chaos test",
    "QMESH_ETCD": ",".join(f"http://{host}:2379" for host in HOSTS.values()),
    "QMESH_SEGMENT_BYTES": "256KiB",  # so that files are closed, packed and deleted during a run
}


class Nodes(ThreeMachines):
    def start(self, env):
        self.logs = dict.fromkeys(HOSTS, "")
        """Of each node's earlier processes."""
        self.nodes = {}
        for name, host in HOSTS.items():
            command = ["qmesh", "serve", "--data", "data", "--node", name, "--replication", f"{host}:5679"]
            self.nodes[name] = self.enter_context(self.process(name, command, _SETTINGS | env))

    def restart(self, name):
        self.logs[name] += self.nodes[name].log
        self.nodes[name].launch()


@contextmanager
def kill(site, name):
    site.nodes[name].kill()
    yield
    site.restart(name)


@contextmanager
def kill_two(site, name):
    with kill(site, name), kill(site, _neighbour(name)):
        yield


@contextmanager
def kill_all(site, name):
    with ExitStack() as stack:
        for each in HOSTS:
            stack.enter_context(kill(site, each))
        yield


@contextmanager
def kill_machine(site, name):
    site.etcd[name].kill()
    with kill(site, name):
        yield
    site.etcd[name].launch()


@contextmanager
def wipe(site, name):
    """It first waits for three copies, since no set outlives the loss of every disk that was in sync."""
    wait_for_sync()
    with kill(site, name):
        shutil.rmtree(site.nodes[name].folder / "data")
        yield


@contextmanager
def pause(site, name):
    with paused(site.nodes[name]):
        yield


@contextmanager
def pause_etcd(site, name):
    with paused(site.etcd[name]), paused(site.etcd[_neighbour(name)]):
        yield


@contextmanager
def isolate(site, name):
    """Clients still reach the machine."""
    others = ", ".join(host for each, host in HOSTS.items() if each != name)
    with _dropping(site, name, incoming=f"ip saddr {{ {others} }}", outgoing=f"ip daddr {{ {others} }}"):
        yield


@contextmanager
def cut_one_way(site, name):
    with _dropping(site, name, incoming=f"ip saddr {HOSTS[_neighbour(name)]}"):
        yield


@contextmanager
def cut_from_peers(site, name):
    with _dropping(site, name, incoming="tcp dport 5679", outgoing="tcp dport 5679"):
        yield


@contextmanager
def cut_from_etcd(site, name):
    with _dropping(site, name, outgoing="tcp dport 2379"):
        yield


@contextmanager
def switchover(site, name):
    ask(leader() or name, "/api/cluster/switchover", "POST")
    yield


@contextmanager
def paused(process):
    os.kill(process.pid, signal.SIGSTOP)
    os.waitid(os.P_PID, process.pid, os.WSTOPPED)  # until then its other threads run on
    try:
        yield
    finally:
        os.kill(process.pid, signal.SIGCONT)


@contextmanager
def _dropping(site, name, **matches):
    site.machines[name].drop(**matches)
    yield
    site.machines[name].drop()


def _neighbour(name):
    return {"a": "b", "b": "c", "c": "a"}[name]


MAIN_FAULTS = [kill, pause, isolate, wipe]
OTHER_FAULTS = [kill_two, kill_all, kill_machine, pause_etcd, cut_one_way, cut_from_peers, cut_from_etcd, switchover]
