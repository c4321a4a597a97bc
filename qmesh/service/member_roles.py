"""What a member of a replica set serves: the whole broker while it leads, and otherwise only the way to the leader."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import TYPE_CHECKING

from twisted.internet.defer import Deferred
from zope.interface import implementer

from qmesh.broker import IDisk, StoreError
from qmesh.broker.store import Replicas
from qmesh.listeners import HTTP, NAME_SERVER, standby
from qmesh.net import Channel, ChannelFuture, EventLoop, EventLoopGroup, HandlerContext, OutboundHandler
from qmesh.plugin import IListener, StartupError
from qmesh.replication.interfaces import IBrokerHost
from qmesh.replication.node import Node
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
        on_failure: Callable[[Exception], None],
    ) -> None:
        self.leading: LeaderInstance | None = None
        self.is_listening = False
        """Whether the leader's ports are open."""
        self._options = options
        self._loops = loops
        self._disk = disk
        self._thread = ThreadPoolExecutor(1, "qmesh-roles")  # not an event loop, since it waits for those
        self._on_failure = on_failure
        self._standby: Ports | None = None

    def start(self) -> None:
        """Check what the leader's listeners will need, so that a mistake shows now and not at a failover."""
        ports = Ports(self._loops.loops[0], self._loops, self._options)
        for listener in self._options.listeners():
            ports.check(listener.name, getattr(self._options, listener.name), has_administrator=True)
        self._definitions = read_definitions(self._options)
        self._open_standby()

    def stop(self) -> None:
        with self._thread:
            self._thread.submit(self._close_standby).result()

    def open(self, replicas: Replicas) -> Deferred[None]:
        def recover() -> None:
            instance = LeaderInstance(
                self._options, self._definitions, self._loops, self.node, replicas, self._disk, self._on_failure
            )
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
                self._on_failure(error)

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
        loop = self._loops.loops[0]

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
        options, loop = self._options, self._loops.loops[0]
        ports = self._standby = Ports(loop, self._loops, options)
        try:
            ports.check(HTTP.name, options.http, has_administrator=True)  # they give nothing of the store's away
            ports.bind(HTTP, options.http, standby.http(self.node, loop))
            ports.bind(NAME_SERVER, options.nameserver, standby.name_server(self.node, loop, options))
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

    def __init__(
        self,
        options: BrokerOptions,
        definitions: DefinitionsFile | None,
        loops: EventLoopGroup,
        node: Node,
        replicas: Replicas,
        disk: IDisk,
        on_failure: Callable[[Exception], None],
    ) -> None:
        super().__init__(options, disk=disk, on_failure=on_failure)
        self._loops = loops
        self._definitions = definitions
        self._replication = node
        self._replicas = replicas
        self._listening = ExitStack()

    def listen(self) -> None:
        self._listening = super()._open_listeners()

    def stop_listening(self) -> None:
        self._listening.close()

    def _read_definitions(self) -> DefinitionsFile | None:
        """The member has read them already, so that a file which has been damaged since can't stop a failover."""
        return self._definitions

    def _open_listeners(self) -> ExitStack:
        return ExitStack()

    def _event_loops(self) -> AbstractContextManager[EventLoopGroup]:
        return nullcontext(self._loops)

    def _make_ports(self, loops: EventLoopGroup) -> Ports:
        assert self._replication is not None
        return _FencedPorts(self._loop, loops, self.options, _Fence(self._replication))


class _FencedPorts(Ports):
    def __init__(self, boss: EventLoop, workers: EventLoopGroup, options: BrokerOptions, fence: _Fence) -> None:
        super().__init__(boss, workers, options)
        self._fence = fence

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
