"""A future that is cheap enough to make for every message.

A standard future is a dozen objects, most of them its condition variable. Making and collecting those took a third of
a send's time, and they are needed only by someone who blocks on a future that isn't done.
"""

import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future, InvalidStateError
from typing import Any, TypeVar, cast

from qmesh.logs import get_logger
from qmesh.net.fork import abandon_in_child
from qmesh.net.future import ChannelFuture

T = TypeVar("T")

log = get_logger("qmesh.client")


class _Guard:
    """One lock for all lean futures, held for a few instructions at a time."""

    def __init__(self) -> None:
        self.abandon()
        abandon_in_child(self)

    def abandon(self) -> None:
        self.lock = threading.RLock()


_guard = _Guard()


class LeanFuture(ChannelFuture[T]):
    """Keeps its outcome itself, and runs `Future.__init__` only when the standard code needs one of its attributes."""

    is_awaited = False

    def __init__(self) -> None:
        self.loop = None
        self._is_done = self._is_standard = False
        self._value: T | None = None
        self._error: BaseException | None = None
        self._callbacks: tuple[Callable[[Future[T]], object], ...] = ()

    def __getattr__(self, name: str) -> Any:
        with _guard.lock:
            is_late = self._is_done and not self._is_standard
            if not self._is_standard:
                Future.__init__(self)
                self._is_standard = True
        if is_late:
            self._complete_standard()
        return object.__getattribute__(self, name)

    def __await__(self) -> Generator[Any, None, T]:
        self.is_awaited = True
        return super().__await__()

    def done(self) -> bool:
        return self._is_done

    def running(self) -> bool:
        return not self._is_done

    def cancel(self) -> bool:
        return False

    def result(self, timeout: float | None = None) -> T:
        if not self._is_done:
            return super().result(timeout)
        if self._error is not None:
            raise self._error
        return cast(T, self._value)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        return self._error if self._is_done else super().exception(timeout)

    def add_done_callback(self, fn: Callable[[Future[T]], object]) -> None:
        with _guard.lock:
            if not self._is_done:
                self._callbacks += (fn,)
                return
        self._call(fn)

    def set_result(self, result: T) -> None:
        self._complete(result, None)

    def set_exception(self, exception: BaseException | None) -> None:
        self._complete(None, exception)

    def _complete(self, value: T | None, error: BaseException | None) -> None:
        with _guard.lock:
            if self._is_done:
                raise InvalidStateError("the future is done already")
            self._value, self._error = value, error
            self._is_done = True
            is_standard, callbacks, self._callbacks = self._is_standard, self._callbacks, ()
        if is_standard:
            self._complete_standard()
        for callback in callbacks:
            self._call(callback)

    def _complete_standard(self) -> None:
        if self._error is None:
            super().set_result(cast(T, self._value))
        else:
            super().set_exception(self._error)

    def _call(self, callback: Callable[[Future[T]], object]) -> None:
        try:
            callback(self)
        except Exception:
            log.exception("The callback %r of a future failed", callback)
