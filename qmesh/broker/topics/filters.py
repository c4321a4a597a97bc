"""Which of a topic's messages a subscription wants."""

import functools
from collections.abc import Callable
from typing import Final, NamedTuple

from qmesh.broker.messages.message import Message
from qmesh.broker.topics.codec import ITopicCodec
from qmesh.broker.topics.errors import FilterError
from qmesh.logs import quoted

EXPRESSION_LENGTH_MAX: Final = 16 * 1024

Matcher = Callable[[ITopicCodec, Message], bool]


class Filter(NamedTuple):
    """A filter in its normal form, which is the same for tags in any order. `parse_filter` makes one."""

    kind: str
    expression: str


EVERYTHING: Final = Filter("TAG", "")


@functools.lru_cache(maxsize=1024)
def parse_filter(kind: str | None, expression: str) -> Filter:
    """Checks only the length. `compile_filter` checks the rest."""
    if len(expression) > EXPRESSION_LENGTH_MAX:
        raise FilterError(f"a filter may have {EXPRESSION_LENGTH_MAX} characters at most")
    if kind not in (None, "", "TAG", "SQL92"):
        raise FilterError(f"a filter is TAG or SQL92, not {quoted(kind)}")
    if kind == "SQL92":
        return Filter(kind, expression.strip())
    if expression.strip() == "*":
        return EVERYTHING
    return Filter("TAG", "||".join(sorted({tag.strip() for tag in expression.split("||")} - {""})))


@functools.lru_cache(maxsize=1024)
def compile_filter(wanted: Filter) -> Matcher:
    """Raises `FilterError`. Keep the filter and call this again, since the result is far larger than the text."""
    if wanted.kind == "SQL92":
        from qmesh.broker.topics.sql import compile_sql

        matches = compile_sql(wanted.expression)
        return lambda codec, message: matches(codec.properties(message))
    if wanted == EVERYTHING:
        return lambda codec, message: True
    tags = frozenset(wanted.expression.split("||"))
    return lambda codec, message: codec.routing_key(message) in tags
