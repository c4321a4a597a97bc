"""Tells whether an HTTP request came through a proxy, whose own address says nothing of the client's."""

import re
from collections.abc import Iterable

import attrs

from qmesh.net.address import PROXIED, Address

FORWARDED_FOR = "forwarded_for"
"""The option of a `PROXIED` address that holds where the request says it came from. Anyone can write that."""

_PROXY_HEADER = re.compile(rb"(x-)?(original-)?forwarded.*|via|.*-(real|client|connecting)-ip|x-envoy-.*")
_CLAIMS = (b"x-forwarded-for", b"x-real-ip", b"forwarded")
_PORT = re.compile(r":[0-9]*$")
_WILDCARDS = ("0.0.0.0", "::")  # dialling one reaches loopback
_CLAIM_BYTES_MAX = 200


def client_address(peer: Address, headers: Iterable[tuple[bytes, bytes]], version: bytes = b"HTTP/1.1") -> Address:
    """`peer`, with the scheme `PROXIED` if the request shows a sign of having been forwarded.

    The signs are a header that proxies add, a client on loopback that asked for a host which isn't, and HTTP/1.0
    with a host, which is how nginx forwards unless it is told otherwise.
    """
    found = {name.lower(): value for name, value in headers}
    host = _PORT.sub("", found.get(b"host", found.get(b":authority", b"")).decode("latin-1")).strip("[].").lower()
    is_for_elsewhere = peer.port and peer.is_loopback and not (Address("tcp", host).is_loopback or host in _WILDCARDS)
    if not (any(map(_PROXY_HEADER.fullmatch, found)) or (host and (is_for_elsewhere or version == b"HTTP/1.0"))):
        return peer
    claim = next((found[name] for name in _CLAIMS if name in found), b"")[-_CLAIM_BYTES_MAX:].decode("latin-1")
    return attrs.evolve(peer, scheme=PROXIED, options={FORWARDED_FOR: claim})
