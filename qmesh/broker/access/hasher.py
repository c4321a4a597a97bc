"""Keeps password hashing off the core's loop, and shares it out among those who ask."""

import hmac
import secrets
from collections.abc import Callable, Hashable
from functools import partial
from ipaddress import IPv6Address

import attrs
from twisted.internet.defer import Deferred, fail
from twisted.python.failure import Failure

from qmesh.broker.access import passwords
from qmesh.broker.access.user import User
from qmesh.broker.errors import AccessRefusedError
from qmesh.net import Address, ChannelFuture, EventLoop

WAITING_PER_HOST_MAX = 64
WAITING_HOSTS_MAX = 1024
_OWN_WORK = object()


@attrs.frozen
class _Job:
    work: Callable[[], str | None] = attrs.field(repr=False)
    waiters: dict[Deferred[str | None], None] = attrs.Factory(dict)


@attrs.frozen
class _Host:
    """Lasts while it has jobs."""

    jobs: dict[Hashable, _Job] = attrs.Factory(dict)
    guessed_at: set[User] = attrs.Factory(set)
    """The users for whom it has sent another password than the one that is known to be right."""


class Hasher:
    """Works on one hash at a time. Hosts take turns, so one that guesses passwords delays mostly itself."""

    def __init__(self, loop: EventLoop, thread: EventLoop) -> None:
        self._loop = loop
        self._thread = thread
        self._key = secrets.token_bytes(32)
        self._waiting: dict[object, _Host] = {}

    def fingerprint(self, password: bytes) -> bytes:
        """A quick digest that means nothing outside this process, to know a right password the next time."""
        return hmac.digest(self._key, password, "sha256")

    def hash(self, password: bytes) -> Deferred[str]:
        passwords.check_password(password)
        return self._add(_OWN_WORK, object(), partial(passwords.hash_password, password)).addCallback(str)

    def is_guessing(self, peer: Address, user: User) -> bool:
        """Then even the right password must take its turn, or the speed of the answer would judge each guess."""
        host = self._waiting.get(_origin(peer)) if self._waiting else None
        return host is not None and user in host.guessed_at

    def verify(self, user: User, password: bytes, peer: Address) -> Deferred[str | None]:
        """See `passwords.verify`. Logins that are alike cost one hash, and one that is cancelled costs it still."""
        hashed, origin = user.password_hash or passwords.DECOY, _origin(peer)
        key, host = (user.name, hashed, self.fingerprint(password)), self._waiting.get(origin)
        if host is None:
            has_room = len(self._waiting) < WAITING_HOSTS_MAX
        else:
            has_room = len(host.jobs) < WAITING_PER_HOST_MAX or key in host.jobs
        if has_room:
            verdict = self._add(origin, key, partial(passwords.verify, password, hashed))
        else:
            verdict = fail(AccessRefusedError("login was refused: too many passwords wait to be checked: try again"))
        if user.known_password is not None and origin in self._waiting:
            self._waiting[origin].guessed_at.add(user)
        return verdict

    def _add(self, origin: object, key: Hashable, work: Callable[[], str | None]) -> Deferred[str | None]:
        was_idle = not self._waiting
        waiters = self._waiting.setdefault(origin, _Host()).jobs.setdefault(key, _Job(work)).waiters
        waiter: Deferred[str | None] = Deferred(waiters.pop)
        waiters[waiter] = None
        if was_idle:
            self._start_next()
        return waiter

    def _start_next(self) -> None:
        origin, host = next(iter(self._waiting.items()))
        key, job = next(iter(host.jobs.items()))
        outcome: ChannelFuture[str | None] = ChannelFuture()
        outcome.add_done_callback(lambda _: self._loop.try_execute(self._finish, origin, key, outcome))
        self._thread.try_execute(outcome.complete_with, job.work)

    def _finish(self, origin: object, key: Hashable, outcome: ChannelFuture[str | None]) -> None:
        host = self._waiting.pop(origin)
        job = host.jobs.pop(key)
        if host.jobs:
            self._waiting[origin] = host
        if self._waiting:
            self._start_next()
        for waiter in list(job.waiters):
            if waiter not in job.waiters:  # cancelled by an earlier one's callback
                continue
            if (error := outcome.exception()) is None:
                waiter.callback(outcome.result())
            else:
                waiter.errback(Failure(error))


def _origin(peer: Address) -> object:
    """One machine commonly has a whole /64 of IPv6 to choose from."""
    try:
        address = IPv6Address(peer.host)
    except ValueError:
        return peer.host
    return address.ipv4_mapped or int(address) >> 64
