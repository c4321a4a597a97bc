"""What both ends of a registration agree on. Each checks the address, since the other may be Apache's."""

import ipaddress
import zlib
from collections.abc import Iterable
from typing import Final

from qmesh.net import Address, AddressError
from qmesh.protocols.rocketmq.wire.codes import Response
from qmesh.protocols.rocketmq.wire.errors import Refusal, quoted

# Our own header field, which Apache ignores: the body lists every topic, so the others have been deleted.
COMPLETE_FIELD: Final = "listsAllTopics"
_CURE = "name an address that clients can reach with --advertise (brokerIP1 on an Apache broker)"


class RegistrationError(Refusal):
    """A broker can't be put into routes as it asks."""

    def __init__(self, remark: str) -> None:
        super().__init__(Response.SYSTEM_ERROR, remark)


def checksum(body: bytes) -> int:
    return zlib.crc32(body) & 0x7FFFFFFF


def check_advertised(address: str, name_servers: Iterable[Address | str]) -> None:
    """Raise `RegistrationError` unless the clients of these name servers could dial the broker at `address`."""
    # Java writes an IPv6 host without brackets as well as with them.
    host, _, port = address.rpartition(":")
    host = host.strip("[]")
    if not (host and port.isascii() and port.isdigit() and len(port) <= 5 and 0 < int(port) < 2**16):
        raise RegistrationError(f"the broker address {quoted(address)} is not HOST:PORT: {_CURE}")
    if is_wildcard(host):
        raise RegistrationError(
            f"the broker address {quoted(address)} is a wildcard, which no client can dial: {_CURE}"
        )
    for name_server in map(_parse_name_server, name_servers):
        if Address("tcp", host).is_loopback and not name_server.is_loopback:
            raise RegistrationError(
                f"the broker address {quoted(address)} is loopback, but the broker and its name server are on "
                f"different hosts, so clients would dial themselves: {_CURE}"
            )


def _parse_name_server(address: Address | str) -> Address:
    try:
        return Address.parse(address)
    except AddressError as error:
        raise RegistrationError(f"can't register with a name server: {error}") from None


def is_wildcard(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_unspecified
    except ValueError:
        return False
