"""A conftest.py for other projects' suites, which fails a test that would dial anything but the broker."""

import os
import sys

BROKER = (os.environ["RABBITMQ_HOST"], int(os.environ["RABBITMQ_5672_TCP"]))


def refuse_other_addresses(event, arguments):
    if event == "socket.getaddrinfo" and arguments[:2] != BROKER:
        raise RuntimeError(f"this test looks up {arguments[:2]}, which is not the broker: leave it out")


sys.addaudithook(refuse_other_addresses)
