"""The SASL mechanisms of every version, as the core's credentials."""

from qmesh.broker import AccessRefusedError
from qmesh.broker.access import Anonymous, Certified, Credentials, UsernamePassword
from qmesh.net import Channel


class Sasl:
    """What one client may log in by. Make it on the channel's loop, once the client has sent something."""

    def __init__(self, channel: Channel) -> None:
        self._certified = _common_name(channel)
        self.mechanisms = ("PLAIN", "ANONYMOUS") if self._certified is None else ("EXTERNAL", "PLAIN", "ANONYMOUS")

    def credentials(self, mechanism: str, response: bytes) -> Credentials:
        """An identity that the client asks to act as is ignored. No refusal quotes the client, who may have slipped."""
        match mechanism, response.split(b"\0"):
            case "PLAIN", [_, name, password]:
                return UsernamePassword(name, password)
            case "ANONYMOUS", _:
                return Anonymous()
            case "EXTERNAL", _ if self._certified is not None:
                return Certified(self._certified)
            case "EXTERNAL", _:
                raise AccessRefusedError(
                    "login was refused: EXTERNAL needs a client certificate with one common name, "
                    "from the broker's tls_client_ca"
                )
        raise AccessRefusedError("login was refused: send a user name and password by PLAIN")


def _common_name(channel: Channel) -> str | None:
    """A listener asks for a certificate only if it can verify it, so any that it has is to be trusted."""
    certificate = getattr(channel.connection, "peer_certificate", None)
    if certificate is None:
        return None
    from cryptography.x509 import NameOID

    names = certificate.subject.get_attributes_for_oid(NameOID.COMMON_NAME)
    return str(names[0].value) if len(names) == 1 else None
