"""conda-forge's RabbitMQ, private to one test run. `make rabbitmq` installs it."""

import os
from pathlib import Path

from tests.support.processes import LOOPBACK, ServerProcess, free_port, require_tool

VERSION = "4.2.5"  # as in the Makefile
PREFIX = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "qmesh-tests" / f"rabbitmq-{VERSION}"
SERVER = PREFIX / "lib/rabbitmq/sbin/rabbitmq-server"
RABBITMQADMIN = PREFIX / f"lib/rabbitmq/plugins/rabbitmq_management-{VERSION}/priv/www/cli/rabbitmqadmin"

# Erlang listens on every interface and leaves an epmd daemon behind, unless told otherwise. These reach every
# runtime that RabbitMQ starts.
ERLANG_FLAGS = "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}"


class RabbitMQ(ServerProcess):
    """RabbitMQ with default settings. Its data, its epmd and its loopback ports are its own.

    Its only plugins are those asked for: the `management` API on `http_port`, `stomp` on `stomp_port` with its
    WebSocket variant on `web_stomp_port`, and any `plugins` that open no port. `settings` are lines of rabbitmq.conf.
    A node that joins `first` shares that one's epmd and cookie.
    """

    def __init__(self, management=False, stomp=False, plugins=(), settings="", name="rabbit", first=None):
        super().__init__([require_tool(SERVER, "RabbitMQ with `make rabbitmq`")])
        self.node = f"{name}@localhost"
        self.amqp_port, self.http_port = free_port(), free_port()
        epmd_port = first.env["ERL_EPMD_PORT"] if first else free_port()
        self.amqp_url = f"amqp://guest:guest@{LOOPBACK}:{self.amqp_port}/%2F"
        epmd = [PREFIX / "bin/epmd", "-address", LOOPBACK, "-port", epmd_port]
        self._epmd = first._epmd if first else ServerProcess(epmd, ports=[epmd_port])
        if first:
            settings += "\ncluster_formation.peer_discovery_backend = classic_config\n"
            settings += f"cluster_formation.classic_config.nodes.1 = {first.node}\n"
            settings += f"cluster_formation.classic_config.nodes.2 = {self.node}\n"
        settings += f"\nlisteners.tcp.1 = {LOOPBACK}:{self.amqp_port}\n"
        plugins = list(plugins)
        if stomp:
            self.stomp_port, self.web_stomp_port = free_port(), free_port()
            plugins += ["rabbitmq_stomp", "rabbitmq_web_stomp"]
            settings += f"stomp.listeners.tcp.1 = {LOOPBACK}:{self.stomp_port}\n"
            settings += f"web_stomp.tcp.ip = {LOOPBACK}\nweb_stomp.tcp.port = {self.web_stomp_port}\n"
        if management:
            plugins.append("rabbitmq_management")
            settings += f"management.tcp.ip = {LOOPBACK}\nmanagement.tcp.port = {self.http_port}\n"
        (self.folder / "rabbitmq.conf").write_text(settings)
        (self.folder / "enabled_plugins").write_text(f"[{', '.join(plugins)}].\n")
        self.env = {
            "HOME": (first or self).folder,
            "PATH": f"{PREFIX / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "ERL_AFLAGS": ERLANG_FLAGS,
            "ERL_EPMD_ADDRESS": LOOPBACK,
            "ERL_EPMD_PORT": epmd_port,
            "RABBITMQ_NODENAME": self.node,
            # Named from the start, the node takes any free port, and does not try one out on every interface first.
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": f"-sname {self.node}",
            "RABBITMQ_CONF_ENV_FILE": self.folder / "rabbitmq-env.conf",
            "RABBITMQ_CONFIG_FILE": self.folder / "rabbitmq.conf",
            "RABBITMQ_ADVANCED_CONFIG_FILE": self.folder / "advanced.config",
            "RABBITMQ_ENABLED_PLUGINS_FILE": self.folder / "enabled_plugins",
            "RABBITMQ_MNESIA_BASE": self.folder / "data",
            "RABBITMQ_LOG_BASE": self.folder / "log",
            "RABBITMQ_LOGS": "-",
        }

    def launch(self):
        if not self._epmd.running:
            self._epmd.start()
        super().launch()

    def wait_until_ready(self):
        self.wait_for_log("Server startup complete")

    def close(self):
        super().close()
        self._epmd.close()
