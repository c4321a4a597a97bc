"""A real Apache RocketMQ from Maven, on loopback and in temporary folders.

    with apache_rocketmq(messageDelayLevel=SHORT_DELAY_LEVELS) as (name_server, broker):
        Producer(name_server.url, group="checkout")

Keyword arguments are settings of Apache's broker.conf.
"""

import contextlib
import socket
from functools import partial
from pathlib import Path

import psutil

from qmesh.protocols.rocketmq.wire.codes import Request
from qmesh.protocols.rocketmq.wire.frames import Command, encode_command
from tests.support.maven import QUICK_START, compile_driver, java_command, resolve
from tests.support.processes import LOOPBACK, PATIENCE, ServerProcess, free_port

VERSION = "5.3.3"
DRIVERS = Path(__file__).parents[1] / "interop" / "rocketmq"

# Retries start at level 3, so these make every retry take a second.
SHORT_DELAY_LEVELS = " ".join(["1s", "2s"] + ["1s"] * 16)

_MIB = 2**20
_BROKER_SETTINGS = {
    "brokerIP1": LOOPBACK,
    "brokerIP2": LOOPBACK,
    "flushDiskType": "SYNC_FLUSH",
    "enablePropertyFilter": "true",
    "filterSupportRetry": "true",
    "traceTopicEnable": "true",
    "mappedFileSizeCommitLog": 64 * _MIB,
    "mappedFileSizeTimerLog": 4 * _MIB,
    "maxHashSlotNum": 100_000,
    "maxIndexNum": 400_000,
    # By default a send that has waited for 200 ms is refused, which a loaded machine would see often.
    "brokerFastFailureEnable": "false",
    "osPageCacheBusyTimeOutMills": 60_000,
    "syncFlushTimeout": 60_000,
    # Each flush compares the whole timer wheel, which keeps an idle broker busy.
    "timerFlushIntervalMs": 600_000,
}
_OPEN_MODULES = tuple(
    f"--add-opens=java.base/{package}=ALL-UNNAMED" for package in ("java.nio", "sun.nio.ch", "jdk.internal.ref")
)


def server_classpath():
    jars = resolve(*(f"org.apache.rocketmq:rocketmq-{part}:{VERSION}" for part in ("namesrv", "broker")))
    return compile_driver(jars, DRIVERS / "NoReplication.java")


class _ApacheServer(ServerProcess):
    def __init__(self, port):
        super().__init__()
        self.port = port
        self.address = f"{LOOPBACK}:{port}"

    def _configure(self, main_class, settings, heap, options):
        config = self.folder / "server.conf"
        settings = {"bindAddress": LOOPBACK, "listenPort": self.port} | settings
        config.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
        self.command = java_command(
            [self.folder, *server_classpath()],
            main_class,
            "-c",
            config,
            heap=heap,
            properties={"user.home": self.folder, "rocketmq.home.dir": self.folder, "java.io.tmpdir": self.folder},
            options=(*options, *_OPEN_MODULES),
        )

    def wait_until_ready(self):
        self.wait_for_log("boot success", timeout=240)
        listening = [each.laddr for each in psutil.Process(self.pid).net_connections() if each.status == "LISTEN"]
        assert all(address.ip.endswith(LOOPBACK) for address in listening), f"not all on loopback: {listening}"


class ApacheNameServer(_ApacheServer):
    def __init__(self):
        super().__init__(free_port())
        self.url = f"rocketmq://{self.address}"
        self._configure("org.apache.rocketmq.namesrv.NamesrvStartup", {}, "128m", QUICK_START)


class ApacheBroker(_ApacheServer):
    """A broker that has registered with `name_servers` (HOST:PORT each) by the time it is ready."""

    def __init__(self, *name_servers, name="broker-a", heap="512m", options=QUICK_START, **settings):
        if not name_servers:
            raise ValueError("give a name server, or Apache's code may look for one on the internet")
        super().__init__(_free_broker_port())
        provider = self.folder / "META-INF" / "service" / "org.apache.rocketmq.store.ha.HAService"
        provider.parent.mkdir(parents=True)
        provider.write_text("NoReplication")
        identity = {"brokerName": name, "namesrvAddr": ";".join(name_servers)}
        self._configure(
            "org.apache.rocketmq.broker.BrokerStartup", _BROKER_SETTINGS | identity | settings, heap, options
        )
        self._name_servers = name_servers

    def wait_until_ready(self):
        """Apache reports a successful boot even if its first registration failed, and tries again much later."""
        super().wait_until_ready()
        for name_server in self._name_servers:
            self.wait_for(partial(_is_registered, self.address, name_server), f"registration with {name_server}")


def _is_registered(broker, name_server):
    host, port = name_server.split(":")
    with socket.create_connection((host, int(port)), PATIENCE) as link, link.makefile("rb") as replies:
        link.sendall(encode_command(Command(Request.GET_BROKER_CLUSTER_INFO)))
        return f'"{broker}"'.encode() in replies.read(int.from_bytes(replies.read(4)))


@contextlib.contextmanager
def apache_rocketmq(**settings):
    """A running name server and broker."""
    with ApacheNameServer() as name_server, ApacheBroker(name_server.address, **settings) as broker:
        yield name_server, broker


def _free_broker_port():
    """A broker also listens two ports below its own."""
    while True:
        port = free_port()
        with contextlib.suppress(OSError), socket.create_server((LOOPBACK, port - 2)):
            return port
