"""What a CONNECT frame asks for: a user, a virtual host and heartbeats."""

import ipaddress
import re
from collections.abc import Container

import attrs
from twisted.cred.credentials import Anonymous, UsernamePassword

from qmesh.net import Address
from qmesh.plugin import AccessRefusedError, Certified
from qmesh.protocols.stomp.wire.frames import Frame, FrameError, quoted

HEARTBEAT_MS_MIN = 1000

_HEART_BEAT = re.compile(r" *([0-9]{1,10}) *, *([0-9]{1,10}) *")


@attrs.define
class Peer:
    """What is known of a client by the time its first frame has been decoded."""

    certified: Certified | None = None
    uses_websocket: bool = False
    address: Address | None = None
    """That of a WebSocket's client, which is not loopback if a proxy has forwarded it."""
    untrusted_origin: str | None = None
    """The web page that opened the WebSocket, unless `stomp_origins` lists it."""


def credentials_of(frame: Frame, peer: Peer) -> Anonymous | Certified | UsernamePassword:
    """Any page can make a browser connect, from loopback and with its certificate. So a page must know a password."""
    login = frame.headers.get("login", "")
    if peer.untrusted_origin is not None and login in ("", "guest"):
        raise AccessRefusedError(
            f"login was refused: a web page at {quoted(peer.untrusted_origin)} needs the password of a user other "
            "than guest: log in as one, or add that origin to stomp_origins"
        )
    if login:
        return UsernamePassword(login.encode(), frame.headers.get("passcode", "").encode())
    return peer.certified or Anonymous()


def virtual_host_of(frame: Frame, known: Container[str]) -> str:
    """Many clients put in `host` the address that they dialled, which then stands for the default virtual host."""
    host = frame.headers.get("host", "")
    return host if host in known or not (host in ("", "localhost") or _is_ip_address(host)) else "/"


def heartbeats_of(frame: Frame) -> tuple[int, int]:
    """The milliseconds between the broker's heartbeats, and between the client's. Zero means none."""
    text = frame.headers.get("heart-beat", "0,0")
    if not (match := _HEART_BEAT.fullmatch(text)):
        raise FrameError(f"the header 'heart-beat' is {quoted(text)}: write two numbers of milliseconds, like 0,10000")
    client_ms, broker_ms = (int(each) and max(int(each), HEARTBEAT_MS_MIN) for each in match.groups())
    return broker_ms, client_ms


def _is_ip_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
