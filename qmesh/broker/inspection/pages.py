"""Pages, their cursors, and the bounds on what one may cost."""

from typing import Any, Final

import attrs

from qmesh.broker.errors import PreconditionFailedError

View = dict[str, Any]
"""Something described in JSON's types."""

PAGE_BYTES_MAX: Final = 4 << 20
"""A page ends with the message that takes it past this."""
READ_BYTES_MAX: Final = 32 << 20
"""How much of a queue or topic one page may read."""
READ_BYTES: Final = 1 << 20
SEARCH_BYTES_MAX: Final = 256 << 20
"""How much of the log one page may search."""


@attrs.frozen(kw_only=True)
class Paging:
    cursor: str | None = None
    limit: int = 100
    body_bytes: int = 4096
    """Where bodies are cut."""
    partition: int | None = None
    """The only one of a topic's partitions to show."""


@attrs.define
class Page:
    items: list[View] = attrs.Factory(list)
    cursor: str | None = None
    """Where the next page starts, or None after the last."""


@attrs.define
class MessagePage(Page):
    previous: str | None = None
    last: str | None = None
    """Where the page before starts, and the last page. Each is None if there is nothing that way."""


def to_cursor(*numbers: int) -> str:
    return ".".join(map(str, numbers))


def from_cursor(cursor: str, count: int, more_max: int = 0) -> list[int]:
    parts = cursor.split(".", count + more_max)
    if count <= len(parts) <= count + more_max and all(_is_number(part) for part in parts):
        return [int(part) for part in parts]
    raise bad_cursor()


def bad_cursor() -> PreconditionFailedError:
    return PreconditionFailedError("the cursor is not one that this list gave out: start again without it")


def _is_number(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) < 20
