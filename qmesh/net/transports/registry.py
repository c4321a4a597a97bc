"""Finds the transport for an address."""

from __future__ import annotations

import functools
import pkgutil

import attrs
from twisted.plugin import IPlugin, getPlugins
from zope.interface import implementer

from qmesh.net.address import ENDPOINT, Address
from qmesh.net.errors import AddressError
from qmesh.net.interfaces import IIncomingNetworkTransport, IOutgoingNetworkTransport, ITransportFactory
from qmesh.net.options import DEFAULT_OPTIONS, ChannelOptions, Framing


@implementer(IPlugin, ITransportFactory)
@attrs.frozen(slots=False)
class TransportPlugin:
    """Declares a transport without importing it. Each `MODULE:NAME` is called with an address and options."""

    scheme: str
    listener: str
    connector: str
    framing: Framing = Framing.STREAM

    def incoming(self, address: Address, options: ChannelOptions) -> IIncomingNetworkTransport:
        transport: IIncomingNetworkTransport = pkgutil.resolve_name(self.listener)(address, options)
        return transport

    def outgoing(self, address: Address, options: ChannelOptions) -> IOutgoingNetworkTransport:
        transport: IOutgoingNetworkTransport = pkgutil.resolve_name(self.connector)(address, options)
        return transport


_HERE = "qmesh.net.transports"
TCP = TransportPlugin("tcp", f"{_HERE}.sockets:SocketListener", f"{_HERE}.sockets:SocketConnector")
TLS = TransportPlugin("tls", f"{_HERE}.tls:TlsListener", f"{_HERE}.tls:TlsConnector")
UNIX = TransportPlugin("unix", f"{_HERE}.unix:UnixListener", f"{_HERE}.sockets:SocketConnector")
UDP = TransportPlugin("udp", f"{_HERE}.udp:UdpListener", f"{_HERE}.udp:UdpConnector", Framing.DATAGRAM)
VM = TransportPlugin("vm", f"{_HERE}.vm:VmListener", f"{_HERE}.vm:VmConnector")
_ENDPOINTS = TransportPlugin(ENDPOINT, f"{_HERE}.endpoint:listener_for", f"{_HERE}.endpoint:EndpointConnector")
_BUILT_IN: dict[str, ITransportFactory] = {plugin.scheme: plugin for plugin in (TCP, TLS, UNIX, UDP, VM, _ENDPOINTS)}


@functools.cache
def _installed() -> dict[str, ITransportFactory]:
    return {plugin.scheme: plugin for plugin in getPlugins(ITransportFactory)}


def _factory(address: Address, framing: Framing) -> ITransportFactory:
    # A search for plugins may import every one on the machine, so our own schemes don't wait for it.
    factory = _BUILT_IN.get(address.scheme) or _installed().get(address.scheme)
    if factory is not None and factory.framing is framing:
        return factory
    problem = "is unknown" if factory is None else f"carries {factory.framing.value}s"
    fitting = ", ".join(sorted(scheme for scheme, plugin in _installed().items() if plugin.framing is framing))
    raise AddressError(f"the transport {address.scheme!r} {problem}: for a {framing.value} protocol use {fitting}")


def incoming_transport(
    address: Address | str | int, options: ChannelOptions = DEFAULT_OPTIONS
) -> IIncomingNetworkTransport:
    """A transport that can listen on `address`, with the framing that `options` asks for."""
    parsed = Address.parse(address)
    return _factory(parsed, options.framing).incoming(parsed, options)


def outgoing_transport(
    address: Address | str | int, options: ChannelOptions = DEFAULT_OPTIONS
) -> IOutgoingNetworkTransport:
    """A transport that can connect to `address`, with the framing that `options` asks for."""
    parsed = Address.parse(address)
    return _factory(parsed, options.framing).outgoing(parsed, options)
