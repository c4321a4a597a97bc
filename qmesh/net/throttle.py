"""Warnings that peers can provoke at will, and that must not fill the log."""

import functools
import time
from collections.abc import Callable
from typing import Any

from twisted.logger import Logger

QUIET_SECONDS = 10.0

_log = Logger("qmesh.net")


class ThrottledLogger:
    """Logs each format at most once in `QUIET_SECONDS`, and says in the next line how many were left out.

    Each format is throttled by itself, so a flood of one kind of line hides no other.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic, log: Logger = _log) -> None:
        self._clock = clock
        self._log = log
        self._quiet: dict[str, tuple[float, int]] = {}  # format -> until when, and how many were left out

    def __call__(self, format: str, /, **fields: Any) -> None:
        now = self._clock()
        until, left_out = self._quiet.get(format, (now, 0))
        if now < until:
            self._quiet[format] = until, left_out + 1
        else:
            self._quiet[format] = now + QUIET_SECONDS, 0
            self._log.warn(
                format + " ({left_out} more since the last such line)" * bool(left_out), left_out=left_out, **fields
            )


class ThrottledWarning(functools.partial[None]):
    """A `ThrottledLogger` for one format. Call it with the fields."""

    def __new__(cls, format: str, clock: Callable[[], float] = time.monotonic) -> "ThrottledWarning":
        return super().__new__(cls, ThrottledLogger(clock), format)
