"""The credentials that `twisted.cred` lacks. Passwords and anonymous logins use its own."""

import attrs
from twisted.cred.credentials import Anonymous, ICredentials, UsernamePassword
from zope.interface import implementer

from qmesh.net import Channel


class ICertified(ICredentials):
    """See `Certified`."""


class ISigned(ICredentials):
    """See `Signed`."""


@implementer(ICertified)
@attrs.frozen
class Certified:
    """The common name of a client certificate that TLS has verified."""

    name: str


@implementer(ISigned)
@attrs.frozen
class Signed:
    """A RocketMQ request. The signature is the raw HMAC-SHA1 of the content under the user's secret key."""

    name: str
    content: bytes = attrs.field(repr=False)
    signature: bytes = attrs.field(repr=False)


Credentials = Anonymous | UsernamePassword | Certified | Signed


def certificate_login(channel: Channel) -> Certified | None:
    """The credentials in a client's TLS certificate. Call it on the channel's loop, once the client has sent something.

    A listener asks for a certificate only if it can verify it, so any that it has is to be trusted.
    """
    certificate = getattr(channel.connection, "peer_certificate", None)
    if certificate is None:
        return None
    from cryptography.x509 import NameOID

    names = certificate.subject.get_attributes_for_oid(NameOID.COMMON_NAME)
    return Certified(str(names[0].value)) if len(names) == 1 else None
