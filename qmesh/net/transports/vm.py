"""`vm://NAME/SERVICE`: connections within one process, with no socket.

The process has one table of bound addresses. A client that finds a SERVICE unbound gives each `IVmProvider` plugin
the chance to start a server there, and then holds a lease on it for as long as it is connected. A plain `vm://NAME`
starts nothing, so a mistyped name is an error.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Self

import attrs
from zope.interface import implementer

from qmesh.net.address import Address
from qmesh.net.errors import AddressError, BindError, ConnectError
from qmesh.net.fork import abandon_in_child
from qmesh.net.future import ChannelFuture, refuse_to_block
from qmesh.net.interfaces import IIncomingNetworkTransport, INetworkConnection, IOutgoingNetworkTransport, IVmProvider
from qmesh.net.loops.base import EventLoop
from qmesh.net.options import ChannelOptions
from qmesh.net.transports.base import BaseTransport
from qmesh.net.transports.pipe import PipeEnd


@attrs.define(eq=False)
class _Name:
    """`users` counts leases and callers who wait for the lock, and the table forgets a name that has none."""

    lock: threading.Lock = attrs.Factory(threading.Lock)
    users: int = 0
    leases: int = 0


class _Table:
    def __init__(self) -> None:
        self.abandon()
        abandon_in_child(self)

    def abandon(self) -> None:
        self.lock = threading.Lock()
        self.listeners: dict[Address, VmListener] = {}
        self.names: dict[str, _Name] = {}
        self.client_numbers = itertools.count(1)

    @contextlib.contextmanager
    def locked(self, host: str) -> Iterator[_Name]:
        with self.lock:
            name = self.names.setdefault(host, _Name())
            name.users += 1
        try:
            with name.lock:
                yield name
        finally:
            with self.lock:
                name.users -= 1
                if not name.users and not name.leases:
                    del self.names[host]


_table = _Table()


@functools.cache
def _providers() -> list[IVmProvider]:
    from twisted.plugin import getPlugins

    return list(getPlugins(IVmProvider))


def _checked(address: Address) -> Address:
    if address.scheme != "vm" or not address.host or address.port:
        raise AddressError(f"{address} is not a vm address: use vm://NAME or vm://NAME/SERVICE")
    return attrs.evolve(address, path=address.path.rstrip("/"))


def _nothing_listens(address: Address) -> ConnectError:
    bound = ", ".join(sorted(map(str, list(_table.listeners)))) or "none"
    return ConnectError(f"cannot connect to {address}: nothing in this process listens there (bound: {bound})")


class VmLease:
    """Keeps a server that was started on demand running. For any other server it does nothing."""

    def __init__(self, address: Address) -> None:
        self._host = address.host
        self._release: Callable[[], None] | None = None
        with _table.locked(address.host) as self._name:
            if self._name.leases or address not in _table.listeners:
                self._release = next(filter(None, (provider.acquire(address) for provider in _providers())), None)
                self._name.leases += self.is_held

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    @property
    def is_held(self) -> bool:
        return self._release is not None

    def release(self) -> None:
        """Let go. If this was the last lease, it blocks until the server has stopped."""
        refuse_to_block("releasing a vm lease")
        with _table.locked(self._host) as name:
            release, self._release = self._release, None
            if release is not None and name is self._name:  # In a forked child, the lease is the parent's.
                name.leases -= 1
                release()


def hold_vm(address: Address | str) -> VmLease:
    """Start the server of `vm://NAME?option=...` if it isn't running, and keep it up until the lease is released."""
    refuse_to_block("hold_vm()")
    return VmLease(_checked(Address.parse(address)))


class _LeasedEnd(PipeEnd):
    """Reports its end only after giving back its lease, so whoever waits for the close waits for the server too."""

    lease: VmLease | None = None

    def _release(self) -> None:
        super()._release()
        if self.lease is not None:
            self._released = ChannelFuture.in_thread("qmesh-vm", self.lease.release)

    def _report_end(self, error: Exception | None) -> None:
        report = super()._report_end
        if self.lease is None:
            report(error)
        else:
            self._released.add_done_callback(lambda released: self.loop.run(report, released.exception() or error))


@implementer(IIncomingNetworkTransport)
class VmListener(BaseTransport):
    def __init__(self, address: Address, options: ChannelOptions) -> None:
        super().__init__(_checked(address), options)
        self.addresses: Sequence[Address] = ()

    def accept(self, loop: EventLoop, accepted: Callable[[INetworkConnection], None]) -> None:
        self._loop = loop
        self._accepted = accepted
        with _table.lock:
            if _table.listeners.setdefault(self.address, self) is not self:
                raise BindError(f"cannot listen on {self.address}: this process already does. Choose another name.")
        self.addresses = [self.address]

    def close(self) -> None:
        with _table.lock:
            if _table.listeners.get(self.address) is self:
                del _table.listeners[self.address]

    def offer(self, end: PipeEnd) -> bool:
        return self._loop.try_execute(self._take, end)

    def _take(self, end: PipeEnd) -> None:
        if _table.listeners.get(self.address) is self:
            self._accepted(end)
        else:
            end.abort()


@implementer(IOutgoingNetworkTransport)
class VmConnector(BaseTransport):
    def __init__(self, address: Address, options: ChannelOptions) -> None:
        super().__init__(_checked(address), options)

    def connect(self, loop: EventLoop) -> ChannelFuture[INetworkConnection]:
        self._future: ChannelFuture[INetworkConnection] = ChannelFuture(loop)
        with _table.lock:
            unmanaged = self.address in _table.listeners and self.address.host not in _table.names
        if unmanaged or not self.address.path:
            self._future.complete_with(self._dial)
        else:
            dialed = ChannelFuture.in_thread("qmesh-vm", self._lease_and_dial)
            dialed.add_done_callback(lambda _: self._return_to(loop, dialed))
        return self._future

    def close(self) -> None:
        if not self._future.done():
            self._future.set_exception(ConnectError(f"gave up connecting to {self.address}"))

    def _lease_and_dial(self) -> INetworkConnection:
        lease = VmLease(self.address)
        try:
            return self._dial(lease if lease.is_held else None)
        except ConnectError:
            lease.release()
            raise

    def _dial(self, lease: VmLease | None = None) -> INetworkConnection:
        server = attrs.evolve(self.address, options={})
        with _table.lock:
            listener = _table.listeners.get(server)
            client = Address("vm", server.host, path=f"/client-{next(_table.client_numbers)}")
        if listener is None:
            raise _nothing_listens(server)
        near, far = _LeasedEnd(client, server), PipeEnd(server, client)
        near.join(far)
        if not listener.offer(far):
            raise _nothing_listens(server)
        near.lease = lease
        return near

    def _return_to(self, loop: EventLoop, dialed: ChannelFuture[INetworkConnection]) -> None:
        if not loop.try_execute(self._dialed, dialed):
            self._dialed(dialed)

    def _dialed(self, dialed: ChannelFuture[INetworkConnection]) -> None:
        if not self._future.done():
            self._future.complete_with(dialed.result)
        elif dialed.exception() is None:
            dialed.result().abort()
