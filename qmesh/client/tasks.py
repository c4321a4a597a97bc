"""Coroutines on a client's event loop. Everything here is used on that loop, unless it says otherwise."""

from collections.abc import Coroutine, Iterable
from typing import Any, TypeVar

from twisted.internet.defer import CancelledError, Deferred, DeferredList
from twisted.internet.task import deferLater
from twisted.python.failure import Failure

from qmesh.client.errors import ClientError, ClientStateError
from qmesh.logs import get_logger
from qmesh.net import ChannelFuture, EventLoop
from qmesh.net.errors import RejectedError

T = TypeVar("T")
Work = Coroutine[Any, Any, T]

log = get_logger("qmesh.client")


class Tasks:
    """A set of coroutines that are cancelled together."""

    def __init__(self, loop: EventLoop) -> None:
        self._loop = loop
        self._running: set[Deferred[Any]] = set()

    def spawn(self, work: Work[object]) -> Deferred[Any]:
        """Run in the background until it ends or is cancelled."""
        return self._track(work).addErrback(_report)

    def submit(self, work: Work[T]) -> ChannelFuture[T]:
        """Like `spawn`, from any thread, with a future for the outcome."""
        future: ChannelFuture[T] = ChannelFuture(self._loop)
        shut_down = ClientStateError("the client was shut down before the operation finished")

        def fail(failure: Failure) -> None:
            future.set_exception(shut_down if failure.check(CancelledError) else failure.value)

        try:
            self._loop.execute(lambda: self._track(work).addCallbacks(future.set_result, fail))
        except RejectedError:
            work.close()
            future.set_exception(shut_down)
        return future

    def cancel(self) -> None:
        while self._running:
            self._running.pop().cancel()

    def _track(self, work: Work[T]) -> Deferred[T]:
        def forget(outcome: Any) -> Any:
            self._running.discard(task)
            return outcome

        task: Deferred[T] = Deferred.fromCoroutine(work)
        self._running.add(task)
        return task.addBoth(forget)


def _report(failure: Failure) -> None:
    if not failure.check(CancelledError):
        log.error("A background task failed, which is a bug in qmesh:\n%s", failure.getTraceback())


class Wakeup:
    """An event that resets itself, for one waiting coroutine. If it is set first, the next `wait` returns at once."""

    def __init__(self, loop: EventLoop) -> None:
        self._loop = loop
        self._is_set = False
        self._sleeper: Deferred[None] | None = None

    def set(self) -> None:
        self._is_set = True
        sleeper, self._sleeper = self._sleeper, None
        if sleeper is not None and not sleeper.called:
            sleeper.callback(None)

    async def wait(self, timeout: float | None = None) -> None:
        if not self._is_set:
            self._sleeper = Deferred()
            timer = None if timeout is None else self._loop.schedule(timeout, self.set)
            try:
                await self._sleeper
            finally:
                if timer is not None:
                    timer.cancel()
        self._is_set = False


class Backoff:
    """Pauses that double, from `first` to `longest` seconds."""

    def __init__(self, first: float = 0.05, longest: float = 1.0) -> None:
        self._first = self._next = first
        self._longest = longest

    def next(self) -> float:
        pause, self._next = self._next, min(2 * self._next, self._longest)
        return pause

    def reset(self) -> None:
        self._next = self._first


class ThrottledLogger:
    """Warns of each kind of error at most once a minute. Unlike `qmesh.net`'s, it logs to the standard library."""

    INTERVAL = 60.0

    def __init__(self, loop: EventLoop) -> None:
        self._clock = loop.clock
        self._quiet_until: dict[tuple[str, type], float] = {}

    def warn(self, what: str, error: BaseException) -> None:
        now, kind = self._clock.seconds(), (what, type(error))
        if now >= self._quiet_until.get(kind, now):
            self._quiet_until[kind] = now + self.INTERVAL
            log.warning("%s: %s", what, error)


def sleep(loop: EventLoop, seconds: float) -> Deferred[None]:
    return deferLater(loop.clock, seconds)


async def attempt_all(works: Iterable[Work[T]]) -> list[T | ClientError]:
    """Run coroutines concurrently, and return each one's result or its `ClientError`."""
    outcomes: list[tuple[bool, Any]] = await DeferredList(map(Deferred.fromCoroutine, works), consumeErrors=True)
    for succeeded, outcome in outcomes:
        if not succeeded and not outcome.check(ClientError):
            outcome.raiseException()
    return [outcome if succeeded else outcome.value for succeeded, outcome in outcomes]


async def gather(works: Iterable[Work[T]]) -> list[T]:
    """Run coroutines concurrently until all have ended, then raise the first failure, if any."""
    results = []
    for outcome in await attempt_all(works):
        if isinstance(outcome, ClientError):
            raise outcome
        results.append(outcome)
    return results
