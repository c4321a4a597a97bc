"""`vm:NAME` for `serverFromString` and `clientFromString`: any stock Twisted protocol over the in-process pipe."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import attrs
from twisted.internet import error, interfaces
from twisted.internet.defer import CancelledError, Deferred, execute, succeed
from twisted.logger import Logger
from twisted.plugin import IPlugin
from twisted.python.failure import Failure
from zope.interface import implementer

from qmesh.net.address import Address
from qmesh.net.errors import BindError, ConnectError
from qmesh.net.interfaces import INetworkConnection, IReceiver
from qmesh.net.loops.base import EventLoop
from qmesh.net.loops.borrowed import ReactorEventLoop
from qmesh.net.options import DEFAULT_OPTIONS
from qmesh.net.transports.vm import VmConnector, VmListener

BUFFERED_BYTES_MAX = 64 * 1024
"""Above this a registered producer is paused, as on Twisted's sockets."""

_log = Logger("qmesh.net")


@implementer(interfaces.ITransport, interfaces.IConsumer, interfaces.IPushProducer, IReceiver)
class _Transport:
    """Shows a connection to a Twisted protocol."""

    def __init__(self, loop: EventLoop, connection: INetworkConnection, protocol: Any) -> None:
        self._loop = loop
        self._connection = connection
        self._protocol = protocol
        self._reason: Exception = error.ConnectionDone()
        self._streaming = False
        self._producer_waits = False
        self.producer: Any = None
        self.connected = True
        self.disconnecting = False

    def write(self, data: bytes) -> None:
        self.writeSequence([data])

    def writeSequence(self, data: Iterable[bytes]) -> None:
        if not self.connected:
            return
        self._connection.sender.send(list(data))
        if self.producer is None or self._producer_waits:
            return
        if not self._streaming:
            self._producer_waits = True
            self._loop.execute(self.sent)
        elif self._connection.sender.pending_bytes > BUFFERED_BYTES_MAX:
            self._producer_waits = True
            self.producer.pauseProducing()

    def loseConnection(self) -> None:
        self.disconnecting = True
        if self.producer is None:
            self._connection.close()
        else:
            self._connection.pause_reading()

    def abortConnection(self) -> None:
        self._reason = error.ConnectionAborted()
        self._connection.abort()

    def getPeer(self) -> Address:
        return self._connection.remote_address

    def getHost(self) -> Address:
        return self._connection.local_address

    def registerProducer(self, producer: Any, streaming: bool) -> None:
        if self.producer is not None:
            raise RuntimeError(f"cannot register {producer}, because {self.producer} was never unregistered")
        if not self.connected:
            producer.stopProducing()
            return
        self.producer, self._streaming, self._producer_waits = producer, streaming, False
        if not streaming:
            producer.resumeProducing()

    def unregisterProducer(self) -> None:
        self.producer = None
        if self.disconnecting:
            self._connection.close()

    def pauseProducing(self) -> None:
        self._connection.pause_reading()

    def resumeProducing(self) -> None:
        if not self.disconnecting:
            self._connection.resume_reading()

    def stopProducing(self) -> None:
        self.loseConnection()

    def received(self, data: bytes) -> None:
        try:
            self._protocol.dataReceived(data)
        except Exception as failure:
            _log.failure("{protocol!r} failed, so its connection is dropped", protocol=self._protocol)
            self._reason = failure
            self._connection.abort()

    def sent(self) -> None:
        if self.producer is not None and self._producer_waits and not self._connection.sender.pending_bytes:
            self._producer_waits = False
            self.producer.resumeProducing()

    def exception(self, error: Exception) -> None:
        self._reason = error

    def closed(self) -> None:
        self.connected = False
        if (producer := self.producer) is not None:
            self.producer = None
            producer.stopProducing()
        self._protocol.connectionLost(Failure(self._reason))


def connect_protocol(loop: EventLoop, connection: INetworkConnection, factory: Any) -> Any:
    """Connect a new protocol and return it, or return None if the factory declines."""
    try:
        if (protocol := factory.buildProtocol(connection.remote_address)) is None:
            connection.abort()
            return None
        transport = _Transport(loop, connection, protocol)
        connection.start(loop, transport)
        protocol.makeConnection(transport)
    except Exception:
        connection.abort()
        raise
    return protocol


@implementer(interfaces.IListeningPort)
class _Port:
    def __init__(self, reactor: Any, address: Address, factory: Any) -> None:
        self._loop = ReactorEventLoop(reactor)
        self._listener = VmListener(address, DEFAULT_OPTIONS)
        self._factory = factory
        self._listening = False

    def startListening(self) -> None:
        try:
            self._listener.accept(
                self._loop, lambda connection: connect_protocol(self._loop, connection, self._factory)
            )
        except BindError as taken:
            raise error.CannotListenError(str(self._listener.address), 0, taken) from None
        self._listening = True
        self._factory.doStart()

    def stopListening(self) -> Deferred[None]:
        if self._listening:
            self._listening = False
            self._listener.close()
            self._factory.doStop()
        return succeed(None)

    def getHost(self) -> Address:
        return self._listener.address


@implementer(interfaces.IStreamServerEndpoint, interfaces.IStreamClientEndpoint)
@attrs.frozen
class VmEndpoint:
    reactor: Any
    address: Address

    def listen(self, protocolFactory: Any) -> Deferred[Any]:
        def start() -> _Port:
            port = _Port(self.reactor, self.address, protocolFactory)
            port.startListening()
            return port

        return execute(start)

    def connect(self, protocolFactory: Any) -> Deferred[Any]:
        loop = ReactorEventLoop(self.reactor)
        dialed = VmConnector(self.address, DEFAULT_OPTIONS).connect(loop)

        def discard(_: object) -> None:
            if dialed.exception() is None:
                dialed.result().abort()

        def refused(failure: Failure) -> None:
            if failure.check(CancelledError):
                dialed.add_done_callback(discard)
            failure.trap(ConnectError)
            raise error.ConnectionRefusedError(string=str(failure.value))

        def serve(connection: INetworkConnection) -> Any:
            if (protocol := connect_protocol(loop, connection, protocolFactory)) is None:
                raise error.NoProtocol()
            return protocol

        return dialed.as_deferred().addCallbacks(serve, refused)


@implementer(
    IPlugin, interfaces.IStreamServerEndpointStringParser, interfaces.IStreamClientEndpointStringParserWithReactor
)
class VmEndpointParser:
    prefix = "vm"

    def parseStreamServer(self, reactor: Any, *args: Any, **options: Any) -> VmEndpoint:
        if len(args) != 1:
            raise ValueError("a vm endpoint is vm:NAME or vm:NAME/SERVICE, then any :option=value")
        return VmEndpoint(reactor, attrs.evolve(Address.parse(f"vm://{args[0]}"), options=options))

    def parseStreamClient(self, reactor: Any, *args: Any, **options: Any) -> VmEndpoint:
        return self.parseStreamServer(reactor, *args, **options)
