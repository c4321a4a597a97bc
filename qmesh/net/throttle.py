"""Warnings that peers can provoke at will, and that must not fill the log."""

import time
from collections.abc import Callable
from typing import Any

from twisted.logger import Logger

QUIET_SECONDS = 10.0

_log = Logger("qmesh.net")


class ThrottledWarning:
    """One kind of log line. After each it keeps quiet for a while, and the next says how many were left out."""

    def __init__(self, format: str, clock: Callable[[], float] = time.monotonic) -> None:
        self._format = format
        self._clock = clock
        self._quiet_until = float("-inf")
        self._left_out = 0

    def __call__(self, **fields: Any) -> None:
        now = self._clock()
        if now < self._quiet_until:
            self._left_out += 1
            return
        self._quiet_until = now + QUIET_SECONDS
        left_out, self._left_out = self._left_out, 0
        _log.warn(
            self._format + " ({left_out} more since the last such line)" * bool(left_out), left_out=left_out, **fields
        )
