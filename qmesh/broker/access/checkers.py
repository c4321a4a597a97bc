"""The `twisted.cred` checker of the user store, and the means to ask any other."""

import hmac
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from twisted.cred.checkers import ICredentialsChecker
from twisted.cred.credentials import IAnonymous, IUsernamePassword, UsernamePassword
from twisted.cred.error import LoginFailed
from twisted.internet.defer import Deferred, maybeDeferred
from twisted.python.failure import Failure
from zope.interface import implementer

from qmesh.broker.access import passwords
from qmesh.broker.access.credentials import Certified, Credentials, ICertified, ISigned, Signed
from qmesh.broker.access.hasher import Hasher, LoginQueue
from qmesh.broker.access.throttle import GuessThrottle
from qmesh.broker.access.user import User
from qmesh.broker.errors import AccessRefusedError
from qmesh.net import Address, EventLoop, ThrottledWarning
from qmesh.net.address import PROXIED

GUEST = "guest"
_UNKNOWN_PEER = Address("tcp", "unknown")


def username_of(credentials: UsernamePassword) -> str:
    return credentials.username.decode(errors="replace")


class ExternalCheckers:
    """Asks stock checkers, in order, on a thread of their own, since they may read files or the network."""

    def __init__(self, checkers: Sequence[ICredentialsChecker], loop: EventLoop, thread: EventLoop) -> None:
        self._checkers = checkers
        self._queue = LoginQueue(loop, thread)
        self._warn = ThrottledWarning("The password checker {checker} failed with {error}, so a login was refused")

    def check(self, credentials: UsernamePassword, peer: Address) -> Deferred[str | None]:
        """The user's name as the first checker to accept it spells it, or None."""
        key = credentials.username, self._queue.fingerprint(credentials.password)
        return self._queue.submit(peer, key, partial(self._ask_each, credentials))

    def _ask_each(self, credentials: UsernamePassword) -> Deferred[str | None]:
        async def ask() -> str | None:
            for checker in self._checkers:
                answer: Deferred[Any] = maybeDeferred(checker.requestAvatarId, credentials)
                avatar_id = await answer.addErrback(self._note_failure, checker)
                if avatar_id:  # the id of an anonymous user is empty
                    return avatar_id.decode(errors="replace") if isinstance(avatar_id, bytes) else str(avatar_id)
            return None

        return Deferred.fromCoroutine(ask())

    def _note_failure(self, failure: Failure, checker: object) -> None:
        if not isinstance(failure.value, LoginFailed):  # only the type is logged, since the text may hold the password
            self._warn(checker=type(checker).__name__, error=type(failure.value).__name__)


@implementer(ICredentialsChecker)
class UserStoreChecker:
    """The built-in checker. A wrong name is refused as a wrong password is, and as slowly."""

    credentialInterfaces = (IUsernamePassword, IAnonymous, ICertified, ISigned)

    def __init__(
        self,
        accounts: Mapping[str, User],
        guest: User,
        hasher: Hasher,
        throttle: GuessThrottle,
        allow_anonymous: bool,
        save: Callable[[User], None],
    ) -> None:
        self._accounts = accounts
        self._guest = guest
        self._hasher = hasher
        self._throttle = throttle
        self._allow_anonymous = allow_anonymous
        self._save = save

    def requestAvatarId(self, credentials: Credentials, peer: Address = _UNKNOWN_PEER) -> Any:
        """Raises `AccessRefusedError`, whose text is for the client."""
        match credentials:
            case UsernamePassword(username=b"guest", password=b"guest"):
                return self._check_guest(peer)
            case UsernamePassword():
                return self._check_password(username_of(credentials), credentials.password, peer)
            case Certified(name) if name in self._accounts:
                return name.encode()
            case Certified(name):
                raise AccessRefusedError(f"login was refused: the certificate is for {name!r}, who is not a user")
            case Signed(name, content, signature):
                return self._check_signature(name, content, signature, peer)
            case _ if IAnonymous.providedBy(credentials):
                return self._check_guest(peer)
        raise TypeError(f"qmesh can't check credentials of type {type(credentials).__name__}: use UsernamePassword")

    def _check_guest(self, peer: Address) -> bytes:
        if not self._guest.is_current:
            raise AccessRefusedError(
                "login was refused: guest and unsigned requests stop working once there is an administrator: "
                "log in as a user"
            )
        if not (peer.is_loopback or self._allow_anonymous):
            way = ", and not through a proxy" if peer.scheme == PROXIED else ""
            raise AccessRefusedError(f"login was refused: guest may connect only from loopback{way}: log in as a user")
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

    def _check_signature(self, name: str, content: bytes, signature: bytes, peer: Address) -> bytes:
        self._throttle.check(peer, name)
        if name in self._accounts and self._accounts[name].has_signed(content, signature):
            return name.encode()
        if not self._accounts:
            raise AccessRefusedError("login was refused: there are no users yet: send no access key, or add that user")
        self._throttle.note_wrong(peer, name)
        raise AccessRefusedError("login was refused: wrong access key or secret key")
