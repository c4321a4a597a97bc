"""Names and figures as people read and type them, in the console and in the terminal."""

import json
import re
from datetime import datetime

_NOT_PLAIN_ASCII = re.compile(
    r"[\xa0\u2000-\u200a\u202f\u205f\u3000]"  # spaces that have a width
    r"|(?<=[^\x00-\x7f])[\u200c\u200d]"  # joiners, as in emoji and Persian, but not hidden in ASCII
    r"|\U0001f3f4[\U000e0030-\U000e007a]{3,7}\U000e007f"  # the flag of a region
    r"|[\U0001f300-\U0001faff]"  # emoji, also those that are newer than this Python
    r"|([^ -~])"  # anything else, which is kept only if it is printable
)


def escaped(text: str) -> str:
    """One line that can't steer a terminal or reorder a page: control and invisible characters become escapes."""
    return text if text.isprintable() else _NOT_PLAIN_ASCII.sub(_escape, text)


def _escape(match: re.Match[str]) -> str:
    return match[0] if match[1] is None or match[1].isprintable() else ascii(match[1])[1:-1]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def size(count: float) -> str:
    from rich.filesize import decimal

    return decimal(int(count))


def moment(epoch_ms: float | None) -> str:
    """A time in ms since the epoch, as local time."""
    if epoch_ms is None:
        return ""
    try:
        return datetime.fromtimestamp(epoch_ms / 1000).isoformat(" ", "seconds")
    except (OverflowError, ValueError, OSError):  # A client chooses when its message is due.
        return f"{epoch_ms} ms after 1970"


def json_or_text(value: str) -> object:
    """A value as a person types it: `60000` is a number, and `dead` is text."""
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return value
