"""Adapts request handlers, plain or `async`, to a connection."""

import inspect
from collections.abc import Callable, Coroutine
from typing import Any, Final

from twisted.internet.defer import Deferred
from twisted.logger import Logger

from qmesh.broker import BrokerError, StoreError
from qmesh.protocols.rocketmq.remoting import RequestHandler
from qmesh.protocols.rocketmq.server.connection import Connection
from qmesh.protocols.rocketmq.server.server_connection import as_refusal
from qmesh.protocols.rocketmq.wire.codes import Response
from qmesh.protocols.rocketmq.wire.errors import Refusal
from qmesh.protocols.rocketmq.wire.frames import Command

# What a request that may load messages counts for against its connection's limit: 64 run at once.
LOADING_BYTES: Final = 256 * 1024

Handlers = dict[int, Callable[[Connection, Command], Command | Coroutine[Any, Any, Command | None] | None]]

_log = Logger("qmesh.rocketmq")


def adapt(handler: Callable[[Connection, Command], Any]) -> RequestHandler:
    """Answer for a coroutine when it ends."""

    async def finish(connection: Connection, request: Command) -> None:
        connection.begin_work(LOADING_BYTES)
        try:
            if response := await handler(connection, request):
                if not connection.channel.memory.has_room_for(len(response.body)):
                    raise Refusal(Response.SYSTEM_BUSY, "the memory budget has no room for this answer now: ask again")
                connection.answer(request, response)
        except (Refusal, BrokerError, StoreError, OSError) as error:
            connection.refuse(request, as_refusal(error))
        except Exception:
            # Not a refusal, which some clients take for success.
            _log.failure("Request {code} from {peer} failed", code=request.code, peer=connection.address)
            connection.hang_up()
        finally:
            connection.end_work(LOADING_BYTES)

    def start(connection: Connection, request: Command) -> None:
        Deferred.fromCoroutine(finish(connection, request))

    return start if inspect.iscoroutinefunction(handler) else handler
