"""What a client shows, whatever its protocol."""

import attrs


@attrs.frozen
class Anonymous:
    """Nothing, which makes the client `guest`."""


@attrs.frozen
class Password:
    name: str
    password: bytes = attrs.field(repr=False)


@attrs.frozen
class Certified:
    """The common name of a client certificate that TLS has verified."""

    name: str


@attrs.frozen
class Signed:
    """A RocketMQ request. The signature is the raw HMAC-SHA1 of the content under the user's secret key."""

    name: str
    content: bytes = attrs.field(repr=False)
    signature: bytes = attrs.field(repr=False)


Credentials = Anonymous | Password | Certified | Signed
