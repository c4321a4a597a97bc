"""From where a listener is bound to where a client should dial."""

from collections.abc import Sequence

import attrs

from qmesh.net import Address

_LOOPBACK_FOR_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def is_wildcard(address: Address) -> bool:
    return address.host in _LOOPBACK_FOR_WILDCARD


def from_here(bound: Address) -> Address:
    """How a client on this machine reaches a listener."""
    return attrs.evolve(bound, host=_LOOPBACK_FOR_WILDCARD.get(bound.host, bound.host))


def amqp_url(bound: Address, as_guest: bool) -> str:
    return _url("amqp", bound, "guest:guest@" if as_guest else "", "/%2F")


def rocketmq_url(bound: Address) -> str:
    return _url("rocketmq", bound)


def http_url(bound: Address) -> str:
    """With no slash at its end."""
    return _url("http", bound)


def _url(scheme: str, bound: Address, login: str = "", path: str = "") -> str:
    if not bound.port:
        return str(bound)
    return f"{scheme}{'s' * _is_tls(bound)}://{login}{from_here(bound).authority}{path}"


def _is_tls(address: Address) -> bool:
    return address.scheme == "tls"


def advertised(bound: Sequence[Address], advertise: str | None) -> str:
    """The `HOST:PORT` that a broker gives to name servers in other processes."""
    listener = next((address for address in bound if address.port), None)
    if listener is None:
        return str(bound[0])
    if advertise is None:
        return listener.authority
    return advertise if ":" in advertise.rpartition("]")[2] else f"{advertise}:{listener.port}"


def for_route(bound: Sequence[Address], advertise: str | None, asked_at: Address) -> str:
    """The broker's address for a client that reached this process's name server at `asked_at`."""
    if asked_at.scheme == "vm":
        return next((str(address) for address in bound if address.scheme == "vm"), advertised(bound, advertise))
    # A route doesn't say whether to use TLS. Clients do as they did with the name server.
    bound = [address for address in bound if address.port and _is_tls(address) == _is_tls(asked_at)] or bound
    if advertise is None:
        wildcard = "::" if ":" in asked_at.host else "0.0.0.0"
        for address in bound:
            if address.port and asked_at.port and address.host in (asked_at.host, wildcard):
                return attrs.evolve(address, host=asked_at.host).authority
    return advertised([from_here(address) for address in bound], advertise)
