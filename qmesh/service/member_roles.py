"""What a member of a replica set serves: the whole broker while it leads, and otherwise only the way to the leader."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import TYPE_CHECKING

from twisted.internet.defer import Deferred
from zope.interface import implementer

from qmesh.broker import IDisk, StoreError
from qmesh.broker.settings import ReloadReport
from qmesh.broker.store import Replicas
from qmesh.listeners import HTTP, NAME_SERVER, standby
from qmesh.net import Address, Channel, ChannelFuture, EventLoopGroup, HandlerContext, OutboundHandler
from qmesh.plugin import IListener, StartupError
from qmesh.replication.interfaces import IBrokerHost
from qmesh.replication.node import Node
from qmesh.service.certificates import Certificates
from qmesh.service.instance import BrokerInstance, read_definitions
from qmesh.service.options import BrokerOptions
from qmesh.service.ports import Ports

if TYPE_CHECKING:
    from qmesh.service.definitions import DefinitionsFile

_CLOSE_TIMEOUT_SECONDS = 0.25  # clients are about to find another node, which waits for this one


@implementer(IBrokerHost)
class BrokerHost:
    """Changes between the two roles on a thread of its own, one step at a time."""

    node: Node

    def __init__(
        self,
        options: BrokerOptions,
        loops: EventLoopGroup,
        disk: IDisk,
        certificates: Certificates,
        reload: Callable[[], Deferred[ReloadReport]],
        on_failure: Callable[[Exception], None],
    ) -> None:
        self.leading: LeaderInstance | None = None
        self.is_listening = False
        """Whether the leader's ports are open."""
        self.options = options
        self.loops = loops
        self.disk = disk
        self.certificates = certificates
        self.reload = reload
        self._thread = ThreadPoolExecutor(1, "qmesh-roles")  # not an event loop, since it waits for those
        self.on_failure = on_failure
        self._standby: Ports | None = None

    def start(self) -> None:
        """Check what the leader's listeners will need, so that a mistake shows now and not at a failover."""
        ports = Ports(self.loops.loops[0], self.loops, self.options, self.certificates)
        for listener in self.options.listeners():
            ports.check(listener.name, getattr(self.options, listener.name), has_administrator=True)
        self.definitions = read_definitions(self.options)
        self._open_standby()

    def stop(self) -> None:
        with self._thread:
            self._thread.submit(self._close_standby).result()

    def reconfigure(self, options: BrokerOptions, report: ReloadReport) -> bool:
        """Reload in either role, and keep the result for the next. Returns whether the definitions have changed."""

        def take_up() -> bool:
            definitions = read_definitions(options)
            self.certificates.reload(options)
            has_changed, self.options, self.definitions = definitions != self.definitions, options, definitions
            if self._standby is not None:
                self._standby.reconfigure(options)
            if self.leading is not None:
                self.leading.reconfigure(options, definitions, report)
            return has_changed

        return self._thread.submit(take_up).result()

    def open(self, replicas: Replicas) -> Deferred[None]:
        def recover() -> None:
            instance = LeaderInstance(self, replicas)
            try:
                self.leading = instance.start()
            except StartupError as error:
                raise error.__cause__ if isinstance(error.__cause__, StoreError) else error from None

        return self._in_thread(recover)

    def serve(self) -> None:
        def listen() -> None:
            assert self.leading is not None
            try:
                self._close_standby()
                self.leading.listen()
                self.is_listening = True
            except Exception as error:
                self.on_failure(error)

        self._thread.submit(listen)

    def close(self) -> Deferred[None]:
        def close() -> None:
            instance, self.leading, self.is_listening = self.leading, None, False
            assert instance is not None
            try:
                instance.stop_listening()
                self._open_standby()
            finally:
                instance.stop()

        return self._in_thread(close)

    def _in_thread(self, task: Callable[[], None]) -> Deferred[None]:
        done: Deferred[None] = Deferred()
        loop = self.loops.loops[0]

        def run() -> None:
            try:
                task()
            except Exception as error:
                loop.execute(done.errback, error)
            else:
                loop.execute(done.callback, None)

        self._thread.submit(run)
        return done

    def _open_standby(self) -> None:
        if self._standby is not None:
            return
        options, loop = self.options, self.loops.loops[0]
        ports = self._standby = Ports(loop, self.loops, options, self.certificates)
        try:
            ports.check(HTTP.name, options.http, has_administrator=True)  # they give nothing of the store's away
            ports.bind(HTTP, options.http, standby.http(self.node, loop))
            uses_tls = any(Address.parse(each).scheme == "tls" for each in options.nameserver)
            tls = self.certificates.client(NAME_SERVER.name) if uses_tls else None
            ports.bind(NAME_SERVER, options.nameserver, standby.name_server(self.node, loop, tls))
        except BaseException:
            self._close_standby()
            raise

    def _close_standby(self) -> None:
        ports, self._standby = self._standby, None
        if ports is not None:
            ports.close()
            ports.close_connections(_CLOSE_TIMEOUT_SECONDS)


class LeaderInstance(BrokerInstance):
    """The broker of one epoch. `start` recovers the store, and `listen` follows once the followers have it all."""

    close_timeout_seconds = _CLOSE_TIMEOUT_SECONDS

    def __init__(self, host: BrokerHost, replicas: Replicas) -> None:
        super().__init__(host.options, disk=host.disk, on_failure=host.on_failure)
        self._host = host
        self._replication = host.node
        self._replicas = replicas
        self._listening = ExitStack()
        self._may_write = False

    def listen(self) -> None:
        self._may_write = True
        self._listening = super()._open_listeners()

    def stop_listening(self) -> None:
        self._listening.close()

    def reload_in_thread(self) -> Deferred[ReloadReport]:
        return self._host.reload()

    def _import_definitions(self) -> None:
        if self._may_write:
            super()._import_definitions()

    def _read_definitions(self) -> DefinitionsFile | None:
        """The member has read them already, so that a file which has been damaged since can't stop a failover."""
        return self._host.definitions

    def _open_listeners(self) -> ExitStack:
        return ExitStack()

    def _event_loops(self) -> AbstractContextManager[EventLoopGroup]:
        return nullcontext(self._host.loops)

    def _make_ports(self, loops: EventLoopGroup) -> Ports:
        return _FencedPorts(self._host)


class _FencedPorts(Ports):
    def __init__(self, host: BrokerHost) -> None:
        super().__init__(host.loops.loops[0], host.loops, host.options, host.certificates)
        self._fence = _Fence(host.node)

    def bind(
        self,
        listener: IListener,
        addresses: Iterable[str],
        initialize: Callable[[Channel], object],
        alpn: bytes | None = None,
    ) -> None:
        def fence_in(channel: Channel) -> None:
            channel.pipeline.add_first(self._fence)
            initialize(channel)

        super().bind(listener, addresses, fence_in, alpn)


class _Fence(OutboundHandler):
    """Drops a client rather than tell it anything after the leader's deadline, as when the process was paused."""

    def __init__(self, node: Node) -> None:
        self._node = node

    def flush(self, ctx: HandlerContext) -> None:
        if self._may_send(ctx):
            ctx.flush()

    def drain(self, ctx: HandlerContext, future: ChannelFuture[None]) -> None:
        self._may_send(ctx)
        ctx.drain(future)

    def close(self, ctx: HandlerContext) -> None:
        if self._may_send(ctx):
            ctx.close()

    def _may_send(self, ctx: HandlerContext) -> bool:
        if not (is_serving := self._node.is_serving):
            ctx.channel.abort()
        return is_serving
