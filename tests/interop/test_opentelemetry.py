"""OpenTelemetry's own SDK sees one trace from the sender to the handler."""

import asyncio
import contextlib
import queue

import pytest
from opentelemetry import baggage, context, propagate, trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from qmesh.client import AmqpConnection, Message, Producer, PullConsumer, PushConsumer
from qmesh.events import Event, EventBus
from tests.support.processes import PATIENCE

URL = "vm://opentelemetry?data=memory"


@pytest.fixture(autouse=True)
def exporter(monkeypatch):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    return exporter


@contextlib.contextmanager
def request():
    token = context.attach(baggage.set_baggage("tenant", "Zoë & co"))
    with trace.get_tracer("test").start_as_current_span("request") as span:
        yield span.get_span_context()
    context.detach(token)


def observe():
    span = trace.get_current_span()
    return span.name, span.parent.trace_id, span.parent.span_id, baggage.get_baggage("tenant")


def child_of(parent, name):
    return name, parent.trace_id, parent.span_id, "Zoë & co"


def test_bus_handlers_continue_the_trace_on_every_attempt(exporter):
    bus, seen = EventBus(URL, backoff=0, retries=1), []

    @bus.handler("like")
    def failing(event):
        seen.append(observe())
        raise ValueError("no")

    @bus.handler("like")
    async def sleeping(event):
        await asyncio.sleep(0)
        seen.append(observe())

    with request() as request_span:
        event_id = bus.publish(Event("like"))
    with bus:
        bus.drain(PATIENCE)
    assert seen == [child_of(request_span, "process like")] * 3
    _, *spans = exporter.get_finished_spans()
    assert sorted(span.status.is_ok for span in spans) == [False, False, True]
    assert {(span.kind, span.attributes["messaging.message.id"]) for span in spans} == {
        (trace.SpanKind.CONSUMER, event_id)
    }


def test_an_event_from_outside_any_trace_gets_no_headers_and_no_span(exporter):
    bus, seen = EventBus(URL), []
    bus.handler("like", name="record")(lambda event: seen.append(event.headers))
    with bus:
        bus.publish(Event("like"))
        bus.drain(PATIENCE)
    assert (seen, exporter.get_finished_spans()) == ([{}], ())


def test_publishing_outside_any_context_asks_no_propagator(monkeypatch):
    injected = []
    monkeypatch.setattr(propagate, "inject", injected.append)
    with EventBus(URL) as bus:
        bus.publish(Event("unheard"))
        assert not injected
        with request():
            bus.publish(Event("unheard"))
        assert injected


def test_rocketmq_consumers_continue_the_trace():
    seen, topics = queue.Queue(), {"orders": "*"}

    async def awaited(message):
        seen.put(observe())

    with (
        Producer(URL) as producer,
        PushConsumer(URL, group="plain", topics=topics, handler=lambda message: seen.put(observe())),
        PushConsumer(URL, group="async", topics=topics, handler=awaited),
        PullConsumer(URL, group="pull", topics=topics) as consumer,
    ):
        with request() as request_span:
            producer.send(Message("orders", "one"))
        with consumer.poll(PATIENCE)[0].span():
            seen.put(observe())
        assert [seen.get(timeout=PATIENCE) for _ in range(3)] == [child_of(request_span, "process orders")] * 3


def test_an_amqp_message_keeps_the_context_that_it_has():
    with AmqpConnection(URL) as connection:
        with request() as request_span:
            connection.publish("", connection.declare_queue("jobs"), "one")
        with trace.get_tracer("test").start_as_current_span("forward"):
            connection.publish("", "jobs", connection.get("jobs").message)
        with connection.get("jobs").span():
            assert observe() == child_of(request_span, "process jobs")
