"""Names and figures as people read them, in the console and in the terminal."""

from datetime import datetime


def escaped(text: str) -> str:
    """One line that can't steer a terminal or reorder a page: whatever isn't printable is written as an escape."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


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
