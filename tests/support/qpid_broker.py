"""Apache Qpid Broker-J from Maven, private to one test run."""

import json
from pathlib import Path

from tests.support.maven import QUICK_START, compile_driver, java_command, resolve
from tests.support.processes import LOOPBACK, ServerProcess, free_port

VERSION = "9.2.0"
PARTS = ("core", "plugins-amqp-0-10-protocol", "plugins-amqp-0-8-protocol", "plugins-memory-store")
PROTOCOLS = {"0-8": "AMQP_0_8", "0-9": "AMQP_0_9", "0-9-1": "AMQP_0_9_1", "0-10": "AMQP_0_10"}


class QpidBroker(ServerProcess):
    """One loopback AMQP port, for `guest` with password `guest`, and one virtual host, `default`, in memory.

    The stock configuration listens on every interface and has a management port, so it is replaced whole. Messages
    don't cross between 0-10 and the older versions, since that takes a further plugin.
    """

    def __init__(self, versions=tuple(PROTOCOLS)):
        super().__init__()
        self.amqp_port = free_port()
        self.amqp_url = f"amqp://guest:guest@{LOOPBACK}:{self.amqp_port}/default"
        configuration = self.folder / "broker.json"
        configuration.write_text(json.dumps(_configuration(self.amqp_port, versions)))
        libraries = resolve(
            *(f"org.apache.qpid:qpid-broker-{part}:{VERSION}" for part in PARTS), "org.slf4j:slf4j-simple:2.0.11"
        )
        self.command = java_command(
            compile_driver(libraries, Path(__file__).with_name("QpidBroker.java")),
            "QpidBroker",
            configuration.as_uri(),
            heap="192m",
            options=(*QUICK_START, "-XX:MaxDirectMemorySize=256m"),
            properties={"QPID_WORK": self.folder},
        )

    def wait_until_ready(self):
        self.wait_for_log("Qpid Broker Ready")


def _configuration(port, versions):
    guest = {"name": "guest", "type": "managed", "password": "guest"}
    return {
        "name": "peer",
        "modelVersion": "9.0",
        "authenticationproviders": [{"name": "plain", "type": "Plain", "secureOnlyMechanisms": [], "users": [guest]}],
        "ports": [
            {
                "name": "AMQP",
                "bindingAddress": LOOPBACK,
                "port": port,
                "protocols": [PROTOCOLS[version] for version in versions],
                "authenticationProvider": "plain",
                "virtualhostaliases": [{"name": kind, "type": kind} for kind in ("nameAlias", "defaultAlias")],
            }
        ],
        "virtualhostnodes": [
            {
                "name": "default",
                "type": "Memory",
                "defaultVirtualHostNode": "true",
                "virtualHostInitialConfiguration": json.dumps({"type": "Memory"}),
            }
        ],
    }
