"""RabbitMQ's `/management` node: HTTP requests for queues, exchanges and bindings, carried in AMQP messages.

A request's `subject` is the method, its `to` is the path, and its body is one AMQP value. The response's `subject` is
the status.
"""

from hashlib import sha256
from typing import Any, TypeVar
from urllib.parse import parse_qsl, quote, unquote

import msgspec

from qmesh.broker import (
    AccessRefusedError,
    BrokerError,
    IQueue,
    LimitError,
    NotFoundError,
    PreconditionFailedError,
    Session,
)
from qmesh.broker.routing.exchange import Binding, ExchangeDefinition
from qmesh.protocols.amqp10.server.addresses import checked_name
from qmesh.protocols.amqp10.server.codec import plain
from qmesh.protocols.amqp10.server.handshake import CONTAINER_ID
from qmesh.protocols.amqp10.wire.errors import AmqpError, Condition
from qmesh.protocols.amqp10.wire.sections import APPLICATION_PROPERTIES, VALUE, Properties, Sections, encode_section
from qmesh.protocols.amqp10.wire.values import NULL, Reader, encode, encode_strings, join_list, join_map

_Response = tuple[int, bytes]
"""A status, and the encoded body."""

_NO_CONTENT = 204, NULL
_NULL_BODY = encode_section(VALUE, None)
_HTTP_VERSION = encode_section(APPLICATION_PROPERTIES, {"http:response": "1.1"})


class _Body(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    arguments: dict[str, Any] = {}


class _QueueBody(_Body):
    durable: bool = True
    exclusive: bool = False
    auto_delete: bool = False


class _ExchangeBody(_Body):
    type: str = "direct"
    durable: bool = True
    auto_delete: bool = False
    internal: bool = False


class _BindingBody(_Body):
    source: str
    binding_key: str = ""
    destination_queue: str | None = None
    destination_exchange: str | None = None


_B = TypeVar("_B", bound=_Body)


def respond(core: Session, request: bytes) -> bytes:
    """Carry out a request, and return the response. Raises `AmqpError` if the message is too malformed to answer."""
    sections = Sections(request.removeprefix(_NULL_BODY))  # Python's client puts that first, out of order
    properties = sections.fields(Properties)
    method = properties.subject or ""
    try:
        body = plain(Reader(sections.encoded_value(VALUE)).value())
        status, content = _route(core, method, properties.to or "", body)
    except (AmqpError, BrokerError, ValueError) as error:
        core.broker.traffic.refused("AMQP 1.0", error)
        status, content = _status_of(error, method), encode(str(error))
    head = Properties(subject=str(status), correlation_id=properties.message_id)
    return head.encode() + _HTTP_VERSION + bytes((0, 0x53, VALUE)) + content


def _status_of(error: Exception, method: str) -> int:
    match error:
        case NotFoundError() if method != "POST":  # for a binding, what is missing is named in the body
            return 404
        case AccessRefusedError() | LimitError():
            return 403
        case PreconditionFailedError() if method == "PUT":
            return 409
    return 400


def _route(core: Session, method: str, target: str, body: object) -> _Response:
    path, _, query = target.partition("?")
    match method, *path.split("/"):
        case "GET", "", "queues", name:
            return 200, _describe_queue(_find_queue(core, _name(name)))
        case "PUT", "", "queues", name if name:
            return _declare_queue(core, _new_name(name), _parse(body, _QueueBody))
        case "DELETE", "", "queues", name:
            return 200, encode({"message_count": core.delete_queue(_name(name))})
        case "DELETE", "", "queues", name, "messages":
            return 200, encode({"message_count": core.purge_queue(_name(name))})
        case "PUT", "", "exchanges", name:
            fields = msgspec.structs.asdict(_parse(body, _ExchangeBody))
            core.declare_exchange(ExchangeDefinition(name=_new_name(name), table=fields.pop("arguments"), **fields))
        case "DELETE", "", "exchanges", name:
            core.delete_exchange(_name(name))
        case "POST", "", "bindings":
            _bind(core, _parse(body, _BindingBody))
        case "GET", "", "bindings":
            found = _find_bindings(core, dict(parse_qsl(query, keep_blank_values=True, errors="strict")))
            return 200, join_list([each for binding in found for each in _describe_binding(binding)])
        case "DELETE", "", "bindings", segment:
            pairs = (each.partition("=") for each in segment.split(";"))
            _unbind(core, {key: _name(value) for key, _, value in pairs})
        case "PUT", "", "auth", "tokens":
            raise _bad_request("qmesh does not renew a login: connect again with the new password")
        case _:
            raise _bad_request(f"there is no {method[:20]} {target[:100]!r}: use /queues, /exchanges or /bindings")
    return _NO_CONTENT


def _bad_request(reason: str) -> AmqpError:
    return AmqpError(Condition.INVALID_FIELD, reason)


def _parse(body: object, kind: type[_B]) -> _B:
    try:
        return msgspec.convert(body, kind)
    except msgspec.ValidationError as error:
        raise _bad_request(f"the request's body is invalid: {error}") from None


def _name(segment: str) -> str:
    return checked_name(unquote(segment, errors="strict"))


def _new_name(segment: str) -> str:
    if "\n" in (name := _name(segment)) or "\r" in name:
        raise _bad_request(f"the name {name!r} has a line break: remove it")
    return name


# Queues


def _find_queue(core: Session, name: str) -> IQueue:
    """Even another connection's exclusive queue, since a responder asks whether its requester is still there."""
    return core.host.queues[name] if name in core.host.queues else core.queue(name)


def _declare_queue(core: Session, name: str, body: _QueueBody) -> _Response:
    status = 200 if name in core.host.queues else 201
    return status, _describe_queue(core.declare_queue(name, **msgspec.structs.asdict(body)))


def _describe_queue(queue: IQueue) -> bytes:
    definition, queue_type = queue.definition, queue.arguments.queue_type
    fields = {
        "name": queue.name,
        "vhost": queue.virtual_host.name,
        "durable": definition.durable,
        "auto_delete": definition.auto_delete,
        "exclusive": definition.owner is not None,
        "type": queue_type,
        "arguments": {"x-queue-type": queue_type, **definition.table},
        "message_count": queue.message_count(),
        "consumer_count": len(queue.subscriptions),
        "leader": CONTAINER_ID,
    }
    return _encode_map(fields, replicas=encode_strings([CONTAINER_ID]))


def _encode_map(fields: dict[str, Any], **encoded: bytes) -> bytes:
    encoded |= {name: encode(value) for name, value in fields.items()}
    return join_map([item for name, value in encoded.items() for item in (encode(name), value)])


# Bindings


def _bind(core: Session, body: _BindingBody) -> None:
    destination, to_exchange = _destination(body.destination_queue, body.destination_exchange)
    core.bind(body.source, destination, checked_name(body.binding_key), body.arguments, to_exchange=to_exchange)


def _unbind(core: Session, fields: dict[str, str]) -> None:
    for binding in _find_bindings(core, fields):
        if _arguments_hash(binding) == fields.get("args", ""):
            source, destination = binding.source.name, binding.destination.name
            core.unbind(source, destination, binding.key, binding.table, to_exchange="dste" in fields)


def _destination(queue: str | None, exchange: str | None) -> tuple[str, bool]:
    if (queue is None) == (exchange is None):
        raise _bad_request("a binding needs one destination, either a queue or an exchange")
    return queue or exchange or "", exchange is not None


def _find_bindings(core: Session, fields: dict[str, str]) -> list[Binding]:
    """The bindings with one source, destination and key. They differ in their arguments."""
    name, to_exchange = _destination(fields.get("dstq"), fields.get("dste"))
    if "src" not in fields or "key" not in fields:
        raise _bad_request("a binding is found by its 'src' and its 'key': give both")
    core.access.check_bind(fields["src"], name)
    topology = core.host.topology
    destination = topology.exchanges.get(name) if to_exchange else core.host.queues.get(name)
    bindings = [] if destination is None else topology.bindings_to(destination)
    return [each for each in bindings if each.key == fields["key"] and each.source.name == fields["src"]]


def _arguments_hash(binding: Binding) -> str:
    return sha256(binding.packed_table).hexdigest()[:32] if binding.table else ""


def _describe_binding(binding: Binding) -> list[bytes]:
    """One entry, or two if an argument is a small integer: with that as a long, and as an int.

    To unbind, Java's client looks for arguments that equal its own, type and all. The core keeps no integer's width.
    """
    kind = binding.destination.destination_type
    path = {"src": binding.source.name, f"dst{kind[0]}": binding.destination.name, "key": binding.key}
    segment = ";".join(f"{key}={quote(value, safe='')}" for key, value in path.items())
    fields = {
        "source": binding.source.name,
        f"destination_{kind}": binding.destination.name,
        "binding_key": binding.key,
        "location": f"/bindings/{segment};args={_arguments_hash(binding)}",
    }
    with_ints = join_map([_encode_narrow(each) for entry in binding.table.items() for each in entry])
    return [_encode_map(fields, arguments=each) for each in dict.fromkeys((encode(binding.table), with_ints))]


def _encode_narrow(value: object) -> bytes:
    if type(value) is int and -(2**31) <= value < 2**31:
        return b"\x71" + value.to_bytes(4, signed=True)
    return encode(value)
