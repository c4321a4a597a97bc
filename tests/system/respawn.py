"""Runs twistd again each time it ends. Each run is a fork, which saves importing everything anew."""

import importlib
import os
import sys

from twisted.scripts import twistd

PRELOADED = (
    "qmesh.cli.twistd",
    "qmesh.service.server",
    "qmesh.service.instance",
    "qmesh.protocols.amqp09.server.pipeline",
)

if __name__ == "__main__":
    for name in PRELOADED:
        importlib.import_module(name)
    assert "twisted.internet.reactor" not in sys.modules, "each run needs a reactor of its own"
    while pid := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        print("A run ended with", status, flush=True)
        if status >= 0:
            sys.exit(status)
    twistd.run()
