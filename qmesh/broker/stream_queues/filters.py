"""`x-stream-filter`: which of a stream's messages a consumer wants."""

from collections.abc import Mapping
from typing import Any

import msgspec

from qmesh.broker.errors import PreconditionFailedError

FILTER_VALUE = "x-stream-filter-value"
"""The header by which a publisher labels a message."""


class StreamFilter(msgspec.Struct, frozen=True):
    values: frozenset[str]
    matches_unfiltered: bool

    def matches(self, headers: Mapping[str, Any]) -> bool:
        value = headers.get(FILTER_VALUE)
        return value in self.values if isinstance(value, str) else self.matches_unfiltered


def parse_filter(values: object, match_unfiltered: object, subject: object) -> StreamFilter | None:
    """From a consumer's arguments, as the client gave them. None means every message."""
    if not isinstance(match_unfiltered, bool | None):
        raise PreconditionFailedError(f"invalid arg 'x-stream-match-unfiltered' for {subject}: expected true or false")
    if values is None:
        return None
    listed: list[Any] = values if isinstance(values, list) else [values]
    if not all(isinstance(each, str) for each in listed):
        raise PreconditionFailedError(
            f"invalid arg 'x-stream-filter' for {subject}: expected a string or a list of them"
        )
    return StreamFilter(frozenset(listed), bool(match_unfiltered))
