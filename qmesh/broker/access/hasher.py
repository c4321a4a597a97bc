"""Keeps password hashing off the core's loop, and shares it out among those who ask."""

import hmac
import secrets
from collections.abc import Callable, Hashable
from functools import partial

import attrs
from twisted.internet.defer import Deferred, fail
from twisted.python.failure import Failure

from qmesh.broker.access import passwords
from qmesh.broker.errors import AccessRefusedError
from qmesh.net import ChannelFuture, EventLoop

WAITING_PER_HOST_MAX = 64
WAITING_HOSTS_MAX = 1024
_OWN_WORK = object()


@attrs.frozen
class _Job:
    work: Callable[[], str | None] = attrs.field(repr=False)
    waiters: list[Deferred[str | None]] = attrs.Factory(list)


class Hasher:
    """Works on one hash at a time. Hosts take turns, so one that guesses passwords delays mostly itself."""

    def __init__(self, loop: EventLoop, thread: EventLoop) -> None:
        self._loop = loop
        self._thread = thread
        self._key = secrets.token_bytes(32)
        self._waiting: dict[object, dict[Hashable, _Job]] = {}

    def fingerprint(self, password: bytes) -> bytes:
        """A quick digest that means nothing outside this process, to know a right password the next time."""
        return hmac.digest(self._key, password, "sha256")

    def hash(self, password: bytes) -> Deferred[str]:
        passwords.check_password(password)
        return self._add(_OWN_WORK, object(), partial(passwords.hash_password, password)).addCallback(str)

    def verify(self, name: str, password: bytes, hashed: str, host: str) -> Deferred[str | None]:
        """See `passwords.verify`. A pool of connections that log in alike costs one hash."""
        key, jobs = (name, hashed, self.fingerprint(password)), self._waiting.get(host, {})
        too_many = len(jobs) >= WAITING_PER_HOST_MAX if jobs else len(self._waiting) >= WAITING_HOSTS_MAX
        if too_many and key not in jobs:
            return fail(
                AccessRefusedError("login was refused: too many passwords wait to be checked: try again")
            )
        return self._add(host, key, partial(passwords.verify, password, hashed))

    def _add(self, host: object, key: Hashable, work: Callable[[], str | None]) -> Deferred[str | None]:
        was_idle = not self._waiting
        waiter: Deferred[str | None] = Deferred()
        self._waiting.setdefault(host, {}).setdefault(key, _Job(work)).waiters.append(waiter)
        if was_idle:
            self._start_next()
        return waiter

    def _start_next(self) -> None:
        host, jobs = next(iter(self._waiting.items()))
        key, job = next(iter(jobs.items()))
        outcome: ChannelFuture[str | None] = ChannelFuture()
        outcome.add_done_callback(lambda _: self._loop.try_execute(self._finish, host, key, outcome))
        self._thread.try_execute(outcome.complete_with, job.work)

    def _finish(self, host: object, key: Hashable, outcome: ChannelFuture[str | None]) -> None:
        jobs = self._waiting.pop(host)
        job = jobs.pop(key)
        if jobs:
            self._waiting[host] = jobs
        if self._waiting:
            self._start_next()
        for waiter in job.waiters:
            if (error := outcome.exception()) is None:
                waiter.callback(outcome.result())
            else:
                waiter.errback(Failure(error))
