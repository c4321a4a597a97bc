"""Which messages a subscription wants."""

import functools
from collections.abc import Callable
from typing import Final

from qmesh.protocols.rocketmq.wire.bodies import Subscription, parse_tags
from qmesh.protocols.rocketmq.wire.codes import Response
from qmesh.protocols.rocketmq.wire.errors import Refusal, quoted
from qmesh.protocols.rocketmq.wire.properties import Property, decode_properties, find_property

EXPRESSION_LENGTH_MAX: Final = 16 * 1024

# Judges a message by its encoded properties. None lets every message through.
Filter = Callable[[str], bool] | None
FilterText = tuple[str, str]  # The arguments of `compile_filter`.


def check_length(expression: str) -> None:
    if len(expression) > EXPRESSION_LENGTH_MAX:
        raise Refusal(
            Response.SUBSCRIPTION_PARSE_FAILED, f"a filter may have {EXPRESSION_LENGTH_MAX} characters at most"
        )


def filter_text(subscription: Subscription) -> FilterText:
    """The same for tags in any order."""
    if subscription.expression_type == "SQL92":
        return "SQL92", subscription.sub_string.strip()
    return "TAG", "||".join(parse_tags(subscription.sub_string))


@functools.lru_cache(maxsize=1024)
def compile_filter(kind: str | None, expression: str) -> Filter:
    """Raise `Refusal` for an expression that can't be used."""
    check_length(expression)
    if kind == "SQL92":
        from qmesh.protocols.rocketmq.server.sql import compile_sql

        matches = compile_sql(expression)
        return lambda properties: matches(decode_properties(properties))
    if kind and kind != "TAG":
        raise Refusal(Response.SUBSCRIPTION_PARSE_FAILED, f"a filter is TAG or SQL92, not {quoted(kind)}")
    tags = frozenset(parse_tags(expression))
    return (lambda properties: find_property(properties, Property.TAGS) in tags) if tags else None
