"""Who may come in."""

import hmac

import attrs

from qmesh.broker.errors import AccessRefusedError


@attrs.frozen
class User:
    name: str


GUEST = User("guest")


class Users:
    def __init__(self, allow_anonymous: bool) -> None:
        self._allow_anonymous = allow_anonymous

    def anonymous(self, from_loopback: bool) -> User:
        if not (from_loopback or self._allow_anonymous):
            raise AccessRefusedError("guests may connect only from loopback, unless the broker has --allow-anonymous")
        return GUEST

    def log_in(self, name: str, password: bytes, from_loopback: bool) -> User:
        if name != GUEST.name or not hmac.compare_digest(password, b"guest"):
            raise AccessRefusedError("login was refused: wrong user name or password")
        return self.anonymous(from_loopback)
