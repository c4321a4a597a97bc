"""Keeps slow password checks off the core's loop, and shares their thread fairly among the clients' hosts."""

import hmac
import secrets
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import attrs
import msgspec
from twisted.internet.defer import Deferred, fail, maybeDeferred
from twisted.python.failure import Failure

from qmesh.broker.access import passwords
from qmesh.broker.access.user import User
from qmesh.broker.errors import AccessRefusedError
from qmesh.net import Address, ChannelFuture, EventLoop

WAITING_PER_HOST_MAX = 64
WAITING_HOSTS_MAX = 1024
CHECK_SECONDS = 5
"""How long a checker's Deferred may take to fire."""
_OWN_WORK = object()
_Work = Callable[[], Deferred[str | None] | str | None]


@attrs.frozen
class _Job:
    work: _Work = attrs.field(repr=False)
    waiters: dict[Deferred[str | None], None] = attrs.Factory(dict)


class _Host(msgspec.Struct, frozen=True):
    """One client host's queued password checks. It is forgotten when it has none."""

    jobs: dict[Hashable, _Job] = msgspec.field(default_factory=dict)
    guessed_at: set[User] = msgspec.field(default_factory=set)
    """The users for whom it has sent another password than the one that is known to be right."""


class LoginQueue:
    """Checks one password at a time. Hosts take turns, so one that guesses passwords delays mostly itself."""

    def __init__(self, loop: EventLoop, thread: EventLoop) -> None:
        self._loop = loop
        self._thread = thread
        self._key = secrets.token_bytes(32)
        self._waiting: dict[object, _Host] = {}

    def fingerprint(self, password: bytes) -> bytes:
        """A quick digest that means nothing outside this process, to know a right password the next time."""
        return hmac.digest(self._key, password, "sha256")

    def submit(self, peer: Address, key: Hashable, work: _Work) -> Deferred[str | None]:
        """Logins with the same `key` share one run of `work`. Cancelling a login doesn't stop that run."""
        origin = peer.origin
        if (host := self._waiting.get(origin)) is None:
            has_room = len(self._waiting) < WAITING_HOSTS_MAX
        else:
            has_room = len(host.jobs) < WAITING_PER_HOST_MAX or key in host.jobs
        if not has_room:
            return fail(AccessRefusedError("login was refused: too many passwords wait to be checked: try again"))
        return self._add(origin, key, work)

    def _add(self, origin: object, key: Hashable, work: _Work) -> Deferred[str | None]:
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

        def run() -> None:
            result: Deferred[Any] = maybeDeferred(job.work)
            if not result.called or result.paused:
                self._thread.schedule(CHECK_SECONDS, result.cancel)
            result.addCallbacks(outcome.set_result, lambda failure: outcome.set_exception(failure.value))

        self._thread.try_execute(run)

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


class Hasher(LoginQueue):
    """The `LoginQueue` that hashes and verifies the user store's passwords."""

    def hash(self, password: bytes) -> Deferred[str]:
        passwords.check_password(password)
        return self._add(_OWN_WORK, object(), partial(passwords.hash_password, password)).addCallback(str)

    def is_guessing(self, peer: Address, user: User) -> bool:
        """Whether that host has a wrong password for the user waiting in the queue.

        Then even the right password must take its turn, or the speed of the answer would judge each guess.
        """
        host = self._waiting.get(peer.origin) if self._waiting else None
        return host is not None and user in host.guessed_at

    def verify(self, user: User, password: bytes, peer: Address) -> Deferred[str | None]:
        """See `passwords.verify`."""
        hashed = user.password_hash or passwords.DECOY
        key = user.name, hashed, self.fingerprint(password)
        result = self.submit(peer, key, partial(passwords.verify, password, hashed))
        if user.known_password is not None and (host := self._waiting.get(peer.origin)) is not None:
            host.guessed_at.add(user)
        return result
