"""The credentials that `twisted.cred` lacks. Passwords and anonymous logins use its own."""

import attrs
from twisted.cred.credentials import Anonymous, ICredentials, UsernamePassword
from zope.interface import implementer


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
