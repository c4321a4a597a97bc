"""A real `twistd -n qmesh` process."""

import sys
from pathlib import Path

from tests.support.processes import LOOPBACK, ServerProcess, free_port

SCRIPTS = Path(sys.executable).parent
LISTENERS = {
    "qmesh": ("amqp", "rocketmq", "nameserver", "http"),
    "qmesh-broker": ("amqp", "rocketmq", "http"),
    "qmesh-nameserver": ("nameserver",),
}


class QmeshProcess(ServerProcess):
    """One of the twistd plugins, with its data in `folder` and its listeners on free loopback ports.

    `flags` go to the plugin, and `off` names listeners to leave closed. A restart keeps the ports and the data:

        with QmeshProcess("--name", "broker-a", "--register", address, plugin="qmesh-broker", off=["amqp"]) as broker:
            broker.kill()
            broker.start()
    """

    def __init__(self, *flags, plugin="qmesh", off=(), scripts=SCRIPTS, env=None):
        self.port_of = {listener: free_port() for listener in LISTENERS[plugin] if listener not in off}
        listeners = [f"--{listener}={self.port_of.get(listener, 'off')}" for listener in LISTENERS[plugin]]
        env = {"PYTHONDONTWRITEBYTECODE": ""} | (env or {})  # Restarts should not each compile qmesh again.
        super().__init__([scripts / "twistd", "-n", "--pidfile=", plugin, *listeners, *flags], env=env)
        self.data = self.folder / "qmesh-data" / "server"

    def wait_until_ready(self):
        self.wait_for_log(" is ready")

    @property
    def amqp_port(self):
        return self.port_of["amqp"]

    @property
    def amqp_url(self):
        return f"amqp://guest:guest@{LOOPBACK}:{self.amqp_port}/%2F"

    @property
    def http_url(self):
        return f"http://{LOOPBACK}:{self.port_of['http']}"

    @property
    def broker_address(self):
        """The RocketMQ broker's HOST:PORT."""
        return f"{LOOPBACK}:{self.port_of['rocketmq']}"

    @property
    def nameserver_address(self):
        return f"{LOOPBACK}:{self.port_of['nameserver']}"

    @property
    def rocketmq_url(self):
        return f"rocketmq://{self.nameserver_address}"
