"""What the handlers of calls have in common."""

from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, Final, NamedTuple

from twisted.internet.defer import Deferred
from twisted.logger import Logger
from twisted.python.failure import Failure

from qmesh import topic_names
from qmesh.broker import BrokerError
from qmesh.protocols.grpc.server.client import Client
from qmesh.protocols.grpc.server.errors import OK, status_of
from qmesh.protocols.grpc.server.transport import Call
from qmesh.protocols.grpc.wire.codes import Code, Refusal
from qmesh.protocols.grpc.wire.schema import CLASSES, Proto

Handler = Callable[[Client, Call, Proto], object]
"""Takes a request, and ends the call now or later. It may raise `Refusal` or `BrokerError`."""

OK_RESPONSE: Final[bytes] = CLASSES["StatusResponse"](status=OK).SerializeToString()

_log = Logger()


class Method(NamedTuple):
    request_class: Any
    handle: Handler
    request_bytes_max: int = 64 * 1024
    is_client_stream: bool = False


def refuse(call: Call, error: BaseException) -> None:
    call.end(CLASSES["StatusResponse"](status=status_of(error)).SerializeToString())


def fail(failure: Failure, call: Call) -> None:
    """`refuse`, as an errback."""
    if not isinstance(failure.value, Refusal | BrokerError):
        _log.failure("A gRPC call failed", failure)
    refuse(call, failure.value or Exception())


def end_when_synced(client: Client, call: Call, response: bytes) -> None:
    client.session.when_synced(partial(call.end, response), partial(refuse, call))


def awaiting(handle: Callable[[Client, Proto], Coroutine[Any, Any, bytes]]) -> Handler:
    """The handler for a coroutine, which returns the response."""

    def start(client: Client, call: Call, request: Proto) -> None:
        Deferred.fromCoroutine(handle(client, request)).addCallback(call.end).addErrback(fail, call)

    return start


def topic_name(resource: Proto) -> str:
    name: str = resource.name
    topic_names.check_topic(name, _IllegalTopic)
    return name


def group_name(resource: Proto) -> str:
    name: str = resource.name
    topic_names.check_group(name, _IllegalGroup)
    return name


class _IllegalTopic(Refusal):
    def __init__(self, message: str) -> None:
        super().__init__(Code.ILLEGAL_TOPIC, message)


class _IllegalGroup(Refusal):
    def __init__(self, message: str) -> None:
        super().__init__(Code.ILLEGAL_CONSUMER_GROUP, message)
