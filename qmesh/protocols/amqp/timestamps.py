"""The timestamp property of the 0-x versions, which their specifications count in seconds and Qpid's Java in ms."""

from contextlib import suppress
from datetime import UTC, datetime

_MILLISECONDS_FROM = 10**11  # 1973 in milliseconds, and the year 5138 in seconds


def moment_of(timestamp: int | None) -> datetime | None:
    """The time that a timestamp stands for. Its size tells whether it counts seconds or milliseconds."""
    with suppress(OverflowError, OSError, ValueError):
        if timestamp is not None:
            return datetime.fromtimestamp(timestamp / 1000 if timestamp >= _MILLISECONDS_FROM else timestamp, UTC)
    return None


def timestamp_of(moment: datetime | None) -> int | None:
    """A time as a timestamp: in milliseconds, unless those would be taken for seconds."""
    if moment is None:
        return None
    milliseconds = round(moment.timestamp() * 1000)
    return milliseconds if milliseconds >= _MILLISECONDS_FROM else milliseconds // 1000
