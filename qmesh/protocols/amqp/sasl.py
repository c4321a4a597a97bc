"""The SASL mechanisms of every version, as the core's credentials."""

from qmesh.broker import AccessRefusedError
from qmesh.broker.access import Anonymous, Credentials, UsernamePassword
from qmesh.broker.access.credentials import certificate_login
from qmesh.net import Channel


class Sasl:
    """One client's SASL mechanisms. Make it on the channel's loop, once the client has sent something."""

    def __init__(self, channel: Channel) -> None:
        self._certified = certificate_login(channel)
        self.mechanisms = ("PLAIN", "ANONYMOUS") if self._certified is None else ("EXTERNAL", "PLAIN", "ANONYMOUS")

    def credentials(self, mechanism: str, response: bytes) -> Credentials:
        """The authorization identity is ignored. No refusal quotes the response, which may hold a password."""
        match mechanism, response.split(b"\0"):
            case "PLAIN", [_, name, password]:
                return UsernamePassword(name, password)
            case "ANONYMOUS", _:
                return Anonymous()
            case "EXTERNAL", _ if self._certified is not None:
                return self._certified
            case "EXTERNAL", _:
                raise AccessRefusedError(
                    "login was refused: EXTERNAL needs a client certificate with one common name, "
                    "from the broker's tls_client_ca"
                )
        raise AccessRefusedError("login was refused: send a user name and password by PLAIN")
