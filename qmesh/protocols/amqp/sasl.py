"""The SASL mechanisms of AMQP 0-10 and 1.0."""

from qmesh.broker import AccessRefusedError, Broker, User

MECHANISMS = ("PLAIN", "ANONYMOUS")


def log_in(broker: Broker, mechanism: str, response: bytes, from_loopback: bool) -> User:
    """Raises `AccessRefusedError`."""
    match mechanism, response.split(b"\0"):
        case "PLAIN", [_, name, password]:
            return broker.users.log_in(name.decode(errors="replace"), password, from_loopback)
        case "ANONYMOUS", _:
            return broker.users.anonymous(from_loopback)
    raise AccessRefusedError("login was refused: send a user name and password by PLAIN")
