"""Tells systemd how a service of `Type=notify` is doing. See sd_notify(3)."""

import os
import re
import socket

from twisted.logger import Logger

from qmesh import platforms

_log = Logger("qmesh")


def notify(state: str) -> None:
    if platforms.HAS_UNIX_SOCKETS and (address := os.environ.get("NOTIFY_SOCKET")):
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.sendto(state.encode(), re.sub("^@", "\0", address))  # @ stands for the abstract name space
        except OSError as error:
            _log.warn("systemd was not told {state}: {reason}: check NOTIFY_SOCKET", state=state, reason=str(error))
