"""Debian's redis-server on loopback, with its files in a temporary folder."""

import redis

from tests.support.processes import LOOPBACK, ServerProcess, free_port, require_tool


class RedisServer(ServerProcess):
    """Reads no configuration file, and syncs each write before it answers. `flags` override that."""

    def __init__(self, *flags):
        self.port = free_port()
        self.url = f"redis://{LOOPBACK}:{self.port}/0"
        program = require_tool("redis-server", "redis-server")
        durable = "--save", "", "--appendonly", "yes", "--appendfsync", "always"
        super().__init__([program, "--bind", LOOPBACK, "--port", self.port, "--dir", ".", *durable, *flags])

    def wait_until_ready(self):
        self.wait_for_log("Ready to accept connections")

    def client(self):
        return redis.Redis(LOOPBACK, self.port, protocol=2)
