"""The JSON bodies of requests to a broker. They are read on the core's loop, so a large one would hold everyone up."""

from typing import Final, TypeVar

from qmesh.protocols.rocketmq.wire.errors import Malformed
from qmesh.protocols.rocketmq.wire.fastjson import decode_body
from qmesh.protocols.rocketmq.wire.frames import Command

JSON_BYTES_MAX: Final = 2 * 1024 * 1024

T = TypeVar("T")


def body_of(request: Command, shape: type[T]) -> T:
    if len(request.body) > JSON_BYTES_MAX:
        raise Malformed(
            f"a JSON body of {len(request.body)} bytes is over the limit of {JSON_BYTES_MAX}: "
            "spread the groups or queues over more clients"
        )
    return decode_body(request.body, shape)
