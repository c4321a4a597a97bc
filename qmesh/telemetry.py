"""Carries OpenTelemetry's context in a message's headers, from the sender to the handler.

A program that has not imported OpenTelemetry has no context, and pays for neither its import nor its calls.
"""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager

_NO_SPAN = contextlib.nullcontext()


def is_in_use() -> bool:
    return "opentelemetry.context" in sys.modules


def has_context() -> bool:
    """Whether there is anything to pass on. Some libraries import OpenTelemetry wherever it is installed."""
    if not is_in_use():
        return False
    import opentelemetry.context

    return bool(opentelemetry.context.get_current())


def context_headers(own: Mapping[str, object]) -> dict[str, str]:
    """The headers to add to a message. There are none if its `own` carry a context, as when it is passed on."""
    headers: dict[str, str] = {}
    if has_context():
        from opentelemetry import propagate

        propagate.inject(headers)
    return {name: value for name, value in headers.items() if value} if headers.keys().isdisjoint(own) else {}


def process_span(
    system: str, destination: str, message_id: str | None, headers: Mapping[str, object]
) -> AbstractContextManager[None]:
    """Make the sender's context current, with a consumer span in it. Does nothing if the headers carry no context."""
    if not headers or not is_in_use():
        return _NO_SPAN
    from opentelemetry import propagate

    if propagate.get_global_textmap().fields.isdisjoint(headers):
        return _NO_SPAN
    attributes = {
        "messaging.system": system,
        "messaging.operation.name": "process",
        "messaging.operation.type": "process",
        "messaging.destination.name": destination,
        "messaging.message.id": message_id or "",
    }
    carrier = {name: value for name, value in headers.items() if isinstance(value, str)}
    return _span(f"process {destination}", attributes, carrier)


@contextlib.contextmanager
def _span(name: str, attributes: dict[str, str], carrier: dict[str, str]) -> Iterator[None]:
    from opentelemetry import context, propagate, trace

    token = context.attach(propagate.extract(carrier))
    try:
        with trace.get_tracer("qmesh").start_as_current_span(name, kind=trace.SpanKind.CONSUMER, attributes=attributes):
            yield
    finally:
        context.detach(token)
