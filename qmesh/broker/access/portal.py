"""Checks credentials, as a `twisted.cred` portal."""

import hmac
from collections.abc import Callable, Mapping
from typing import Any

import attrs
from twisted.cred.checkers import ICredentialsChecker
from twisted.cred.credentials import ICredentials
from twisted.cred.portal import IRealm, Portal
from twisted.internet.defer import Deferred
from zope.interface import implementer

from qmesh.broker.access import passwords
from qmesh.broker.access.credentials import Anonymous, Certified, Credentials, Password, Signed
from qmesh.broker.access.hasher import Hasher
from qmesh.broker.access.user import IUser, User
from qmesh.broker.errors import AccessRefusedError
from qmesh.net import Address

GUEST = "guest"


class IAttempt(ICredentials):
    """Credentials, and where they came from."""


@implementer(IAttempt)
@attrs.frozen
class _Attempt:
    credentials: Credentials
    peer: Address


@implementer(ICredentialsChecker, IRealm)
class Doorkeeper:
    """The portal's checker and its realm. A wrong name is refused as a wrong password is, and as slowly."""

    credentialInterfaces = (IAttempt,)

    def __init__(
        self,
        accounts: Mapping[str, User],
        guest: User,
        hasher: Hasher,
        allow_anonymous: bool,
        save: Callable[[User], None],
    ) -> None:
        self._accounts = accounts
        self._guest = guest
        self._hasher = hasher
        self._allow_anonymous = allow_anonymous
        self._save = save
        self._portal = Portal(self, [self])

    def log_in(self, credentials: Credentials, peer: Address) -> Deferred[User]:
        login: Deferred[Any] = self._portal.login(_Attempt(credentials, peer), None, IUser)
        return login.addCallback(lambda granted: granted[1])

    def requestAvatarId(self, credentials: _Attempt) -> Any:
        peer = credentials.peer
        match credentials.credentials:
            case Anonymous() | Password("guest", b"guest"):
                return self._check_guest(peer)
            case Password(name, password):
                return self._check_password(name, password, peer)
            case Certified(name) if name in self._accounts:
                return name.encode()
            case Certified(name):
                raise AccessRefusedError(f"login was refused: the certificate is for {name!r}, who is not a user")
            case Signed(name, content, signature):
                return self._check_signature(name, content, signature)

    def requestAvatar(self, avatarId: Any, mind: object, *interfaces: Any) -> Any:
        name = avatarId.decode()
        return IUser, self._guest if name == GUEST else self._accounts[name], lambda: None

    def _check_guest(self, peer: Address) -> bytes:
        if not self._guest.is_current:
            raise AccessRefusedError(
                "login was refused: guest and unsigned requests stop working once there is an administrator: "
                "log in as a user"
            )
        if not (peer.is_loopback or self._allow_anonymous):
            raise AccessRefusedError("login was refused: guest may connect only from loopback: log in as a user")
        return GUEST.encode()

    def _check_password(self, name: str, password: bytes, peer: Address) -> bytes | Deferred[bytes]:
        wrong = AccessRefusedError("login was refused: wrong user name or password")
        if name == GUEST or not self._accounts or not 0 < len(password) <= passwords.PASSWORD_BYTES_MAX:
            raise wrong
        user = self._accounts.get(name) or User(name)
        hashed, fingerprint = user.password_hash, self._hasher.fingerprint(password)

        def is_known() -> bool:
            return hmac.compare_digest(user.known_password or b"", fingerprint)

        def judge(kept: str | None) -> bytes:
            if kept is not None and user.password_hash == hashed:  # or else it has changed meanwhile
                user.password_hash, user.known_password = kept, fingerprint
                if kept != hashed:
                    self._save(user)
            if not is_known():
                raise wrong
            return name.encode()

        if is_known() and not self._hasher.is_guessing(peer, user):
            return name.encode()
        return self._hasher.verify(user, password, peer).addCallback(judge)

    def _check_signature(self, name: str, content: bytes, signature: bytes) -> bytes:
        if name in self._accounts and self._accounts[name].has_signed(content, signature):
            return name.encode()
        if not self._accounts:
            raise AccessRefusedError("login was refused: there are no users yet: send no access key, or add that user")
        raise AccessRefusedError("login was refused: wrong access key or secret key")
