"""Publishing a message and getting some, as an AMQP 0-9-1 client would."""

import base64
from contextlib import suppress
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct
from twisted.internet.defer import Deferred

from qmesh.admin import authorization, views
from qmesh.admin.call import Call
from qmesh.admin.declarations import Table, checked_name, checked_table
from qmesh.admin.errors import HttpError, bad_request
from qmesh.admin.replies import plain
from qmesh.admin.routing import Routes
from qmesh.broker import (
    NO_TTL,
    Broker,
    Delivery,
    IQueue,
    Message,
    NotFoundError,
    Outcome,
    reject,
    requeue,
    settle,
)
from qmesh.broker.queues.arguments import TTL_MS_MAX
from qmesh.protocols.amqp09.server.codec import FORMAT, check_fits_a_frame, routing_keys_in
from qmesh.protocols.amqp09.server.consumer import payload_for
from qmesh.protocols.amqp09.wire.payloads import address_of, body_of, build_payload, properties_of
from qmesh.protocols.amqp09.wire.properties import Properties
from qmesh.protocols.amqp09.wire.tables import decode_table, encode_table

routes = Routes()

GET_COUNT_MAX = 1000
GET_BYTES_MAX = 16 << 20
"""A get takes no further message once it holds this much."""


class _Properties(Struct):
    content_type: str | None = None
    content_encoding: str | None = None
    headers: Table = None
    delivery_mode: Annotated[int, Meta(ge=1, le=2)] | None = None
    priority: Annotated[int, Meta(ge=0, le=255)] | None = None
    correlation_id: str | None = None
    reply_to: str | None = None
    expiration: Annotated[int, Meta(ge=0, le=TTL_MS_MAX)] | None = None
    message_id: str | None = None
    timestamp: Annotated[int, Meta(ge=0, le=2**63 - 1)] | None = None
    type: str | None = None
    user_id: str | None = None
    app_id: str | None = None
    cluster_id: str | None = None


class _Publication(Struct):
    routing_key: str
    payload: str
    payload_encoding: Literal["string", "base64"] = "string"
    properties: _Properties | Annotated[list[None], Meta(max_length=0)] | None = None


class _Get(Struct):
    ackmode: Literal["ack_requeue_true", "ack_requeue_false", "reject_requeue_true", "reject_requeue_false"]
    count: Annotated[int, Meta(ge=1, le=GET_COUNT_MAX)] = 1
    encoding: Literal["auto", "base64"] = "auto"
    truncate: Annotated[int, Meta(ge=0)] | None = None


@routes.post("/api/exchanges/{vhost}/{exchange}/publish", requires=authorization.session, is_logged=False)
def publish(call: Call, vhost: str, exchange: str) -> object:
    session = call.session
    session.access.check_publish(exchange := views.exchange_name(exchange))
    if (target := session.host.topology.exchange(exchange)).definition.internal:  # 401 would blame the user's rights
        raise bad_request(f"cannot publish to internal {target}: publish to an exchange that is bound to it")
    request = call.json(_Publication)
    given = request.properties if isinstance(request.properties, _Properties) else _Properties()
    if given.user_id is not None:
        session.access.check_user_id(given.user_id)
    headers = checked_table(given.headers)
    if not all(isinstance(headers.get(name, []), list) for name in ("CC", "BCC")):
        raise bad_request("the CC and BCC headers hold routing keys: give each as an array")
    extra_keys = routing_keys_in(headers.get("CC")) + routing_keys_in(headers.pop("BCC", None))
    fields = msgspec.structs.asdict(given)
    fields["headers"] = encode_table(headers) or None
    fields["expiration"] = None if given.expiration is None else str(given.expiration)
    body = _body(request, call.broker.settings.message_bytes_max)
    try:
        payload = build_payload(
            exchange, checked_name("a routing key", request.routing_key, 0), Properties(**fields), body
        )
    except ValueError as error:
        raise bad_request(f"a property is too long ({error}): shorten it") from None
    check_fits_a_frame(payload)
    ttl_ms = NO_TTL if given.expiration is None else given.expiration
    message = Message(FORMAT, payload, len(body), ttl_ms, given.priority or 0, extra_keys=tuple(extra_keys))
    outcome = session.publish(exchange, request.routing_key, message)
    if outcome is Outcome.REJECTED:
        raise bad_request("a queue is full and rejected the message: consume from it, or raise its limit")
    return {"routed": outcome is Outcome.ROUTED}


@routes.post("/api/queues/{vhost}/{queue}/get", requires=authorization.session, is_logged=False)
async def get(call: Call, vhost: str, queue: str) -> object:
    session = call.session
    source, request = session.readable_queue(queue), call.json(_Get)
    taken: list[Delivery] = []
    rows, held_bytes = [], 0
    try:
        while len(taken) < request.count and held_bytes < GET_BYTES_MAX and (got := await take(call.broker, source)):
            delivery, payload = got
            taken.append(delivery)
            held_bytes += len(payload)
            rows.append(_describe(payload, request) | {"redelivered": delivery.redelivered})
            rows[-1]["message_count"] = source.waiting_count
        call.node.check_room(held_bytes)
        if call.request.is_abandoned:  # It may have waited long for memory.
            raise HttpError(408, "the client left before its messages were ready")
    except BaseException:
        requeue(taken, counted=False, seen=False)
        raise
    for delivery in taken:
        session.count_get(source, delivery, auto_ack=False)
    if len(taken) < request.count and held_bytes < GET_BYTES_MAX:
        session.count_get(source, None, auto_ack=False)
    if request.ackmode == "ack_requeue_false":
        settle(taken)
    elif request.ackmode == "reject_requeue_false":
        reject(taken)
    else:
        requeue(taken, counted=False)  # looking must not bring a message nearer to its delivery limit
    return rows


def take(broker: Broker, queue: IQueue) -> Deferred[tuple[Delivery, bytes] | None]:
    """The next message and its payload. The queue calls back in the middle of dispatching, so go on afterwards."""
    result: Deferred[tuple[Delivery, bytes] | None] = Deferred()

    def got(delivery: Delivery | None) -> None:
        broker.loop.execute(result.callback, delivery and (delivery, payload_for(delivery, broker.codecs)))

    if queue.deleted:  # it would never call back
        raise NotFoundError(f"{queue} was deleted")
    queue.get(got, lambda error: broker.loop.execute(result.errback, error))
    return result


def _body(request: _Publication, bytes_max: int) -> bytes:
    try:
        is_text = request.payload_encoding == "string"
        body = (
            request.payload.encode() if is_text else base64.b64decode("".join(request.payload.split()), validate=True)
        )
    except ValueError:
        raise bad_request("the payload isn't base64: correct it, or set payload_encoding to 'string'") from None
    if len(body) > bytes_max:
        raise HttpError(413, f"the message is over the limit of {bytes_max} bytes: raise message_bytes_max")
    return body


def _describe(payload: bytes, request: _Get) -> views.Row:
    exchange, routing_key = address_of(payload)
    properties = {
        name: each for name, each in msgspec.structs.asdict(properties_of(payload)).items() if each is not None
    }
    if "headers" in properties:
        properties["headers"] = decode_table(properties["headers"])
    body = body_of(payload)
    text, encoding = _shown(body[: request.truncate], request.encoding)
    return {
        "exchange": exchange,
        "routing_key": routing_key,
        "properties": plain(properties),
        "payload": text,
        "payload_encoding": encoding,
        "payload_bytes": len(body),
    }


def _shown(body: bytes, encoding: str) -> tuple[str, str]:
    if encoding == "auto":
        with suppress(UnicodeDecodeError):
            return body.decode(), "string"
    return base64.b64encode(body).decode(), "base64"
