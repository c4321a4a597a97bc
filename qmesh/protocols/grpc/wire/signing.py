"""The header that signs a call.

    authorization: MQv2-HMAC-SHA1 Credential=NAME, SignedHeaders=x-mq-date-time, Signature=HEX

The signature covers only the header `x-mq-date-time`. Some SDKs put local time there, so its age can't be checked.
"""

import re
from typing import Final

from qmesh.protocols.grpc.wire.codes import Code, Refusal

# Go's SDK puts a region and a service behind the name.
_AUTHORIZATION: Final = re.compile(
    rb"MQv2-HMAC-SHA1 Credential=([^,/]*)(?:/[^,]*)?, ?SignedHeaders=x-mq-date-time, ?Signature=([0-9a-fA-F]{40})"
)


def parse_authorization(header: bytes) -> tuple[str, bytes]:
    """The user's name and the HMAC. A call without credentials has no name, though Python's SDK signs it anyway."""
    if not header:
        return "", b""
    if not (found := _AUTHORIZATION.fullmatch(header)):
        raise Refusal(Code.UNAUTHORIZED, "login was refused: the authorization header is no MQv2-HMAC-SHA1 signature")
    return found[1].decode(errors="replace"), bytes.fromhex(found[2].decode())
