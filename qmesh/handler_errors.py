"""What a handler raises to decide its message's fate. The RocketMQ client and the event bus share these."""

import math
from datetime import timedelta


class Retry(Exception):
    """Raise it in a handler to get the message again, after `delay` seconds if given. It counts as a retry.

    If the retries run out, the dead letter keeps the `reason`.
    """

    def __init__(self, delay: float | timedelta | None = None, reason: str = "the handler asked for a retry") -> None:
        super().__init__(reason)
        seconds = delay.total_seconds() if isinstance(delay, timedelta) else delay
        self.delay = None if seconds is None else check_delay(seconds, ValueError)


class Reject(Exception):
    """Raise it in a handler to make the message a dead letter now. The dead letter keeps its text as the reason."""


def check_delay(seconds: float, error: type[Exception]) -> float:
    if not isinstance(seconds, int | float) or not 0 <= seconds < math.inf:
        raise error(f"a retry's delay is a number of seconds that is not negative, not {seconds!r}")
    return seconds
