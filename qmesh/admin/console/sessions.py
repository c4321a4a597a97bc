"""Who has logged in to the console. Sessions live in memory, so a restart ends them."""

import hashlib
import secrets

import attrs

from qmesh.broker import User

SESSION_SECONDS = 12 * 3600
SESSIONS_MAX = 1000
SESSIONS_PER_USER_MAX = 20


@attrs.frozen
class _Session:
    user: User
    password_hash: str | None = attrs.field(repr=False)
    ends_at: float

    def is_valid(self, now: float) -> bool:
        return now < self.ends_at and self.user.is_current and self.user.password_hash == self.password_hash


class Sessions:
    """Login sessions, keyed by their token's digest so that timing leaks nothing. At a limit the oldest ends."""

    def __init__(self) -> None:
        self._open: dict[bytes, _Session] = {}

    def begin(self, user: User, now: float) -> str:
        """Returns the token."""
        self._open = {key: each for key, each in self._open.items() if each.is_valid(now)}
        own = [key for key, each in self._open.items() if each.user is user]
        if len(own) >= SESSIONS_PER_USER_MAX:
            del self._open[own[0]]
        elif len(self._open) >= SESSIONS_MAX:
            del self._open[next(iter(self._open))]
        token = secrets.token_urlsafe(32)
        self._open[_digest(token)] = _Session(user, user.password_hash, now + SESSION_SECONDS)
        return token

    def user_of(self, token: str, now: float) -> User | None:
        session = self._open.get(_digest(token))
        return session.user if session and session.is_valid(now) else None

    def end(self, token: str) -> None:
        self._open.pop(_digest(token), None)


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()
