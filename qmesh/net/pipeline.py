"""The ordered handlers of one channel."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from twisted.logger import Logger
from twisted.python.failure import Failure
from zope.interface import implementer

from qmesh.net.context import HandlerContext
from qmesh.net.errors import NetError, RejectedError
from qmesh.net.handler import Handler
from qmesh.net.interfaces import IChannelPipeline, IHandler

if TYPE_CHECKING:
    from qmesh.net.channel import Channel
    from qmesh.net.loops.base import EventLoop

_log = Logger("qmesh.net")


class Tail(Handler):
    """Logs what no handler took."""

    def channel_read(self, ctx: HandlerContext, message: Any) -> None:
        _log.warn(
            "No handler of {channel!r} took a message of type {kind}, so it is dropped. The pipeline is {names}.",
            channel=ctx.channel,
            kind=type(message).__name__,
            names=ctx.pipeline.names,
        )

    def user_event_triggered(self, ctx: HandlerContext, event: Any) -> None:
        _log.debug("No handler of {channel!r} took the event {event!r}", channel=ctx.channel, event=event)

    def exception_caught(self, ctx: HandlerContext, error: Exception) -> None:
        if isinstance(error, NetError | OSError):
            _log.warn("Closing {channel!r}: {error}", channel=ctx.channel, error=error)
        else:
            _log.failure("Closing {channel!r}: no handler took this error", Failure(error), channel=ctx.channel)
        ctx.close()


@implementer(IChannelPipeline)
class ChannelPipeline:
    """A handler that is added off the channel's loop, or before registration, takes part once the loop has seen it."""

    def __init__(self, channel: Channel, head: IHandler, tail: IHandler) -> None:
        self.channel = channel
        self.head = HandlerContext(self, "head", head, None)
        self.tail = HandlerContext(self, "tail", tail, None)
        self._contexts: list[HandlerContext] = []
        self._lock = threading.RLock()
        self._started = False
        self._relink()

    @property
    def names(self) -> list[str]:
        return [ctx.name for ctx in self._contexts]

    def get(self, name: str) -> IHandler | None:
        return next((ctx.handler for ctx in self._contexts if ctx.name == name), None)

    def context(self, target: str | IHandler) -> HandlerContext:
        for ctx in self._contexts:
            if ctx.name == target or ctx.handler is target:
                return ctx
        raise KeyError(f"the pipeline has no handler {target!r}, only {self.names}")

    def add_first(self, handler: IHandler, name: str | None = None, loop: EventLoop | None = None) -> ChannelPipeline:
        return self._add(lambda: 0, handler, name, loop)

    def add_last(self, handler: IHandler, name: str | None = None, loop: EventLoop | None = None) -> ChannelPipeline:
        return self._add(lambda: len(self._contexts), handler, name, loop)

    def add_before(
        self, target: str | IHandler, handler: IHandler, name: str | None = None, loop: EventLoop | None = None
    ) -> ChannelPipeline:
        return self._add(lambda: self._contexts.index(self.context(target)), handler, name, loop)

    def add_after(
        self, target: str | IHandler, handler: IHandler, name: str | None = None, loop: EventLoop | None = None
    ) -> ChannelPipeline:
        return self._add(lambda: self._contexts.index(self.context(target)) + 1, handler, name, loop)

    def replace(
        self, target: str | IHandler, handler: IHandler, name: str | None = None, loop: EventLoop | None = None
    ) -> IHandler:
        with self._lock:
            old = self.context(target)
            new = self._new_context(handler, name, loop, replacing=old)
            self._contexts = [new if ctx is old else ctx for ctx in self._contexts]
        self._apply(old, new)
        removed: IHandler = old.handler
        return removed

    def remove(self, target: str | IHandler) -> IHandler:
        with self._lock:
            old = self.context(target)
            self._contexts = [ctx for ctx in self._contexts if ctx is not old]
        self._apply(old)
        removed: IHandler = old.handler
        return removed

    def fire_user_event_triggered(self, event: Any) -> None:
        self.head.fire_user_event_triggered(event)

    def start(self) -> None:
        """Let the handlers that were added before registration take part. Called on the channel's loop."""
        with self._lock:
            self._started = True
            waiting = self._contexts
        self._change(None, *waiting)

    def stop(self, stopped: Callable[[], None]) -> None:
        """Remove the handlers from head to tail, each behind the events that are still on their way to it."""
        while True:
            with self._lock:
                if not self._contexts:
                    break
                ctx = self._contexts[0]
                if not ctx.loop.in_event_loop() and _try_execute(ctx.loop, self.stop, stopped):
                    return
                self._contexts = self._contexts[1:]
            self._relink()
            if ctx._added:
                ctx.is_removed = True
                ctx._unlink()
                self._retire(ctx)
        stopped()

    def _add(
        self, position: Callable[[], int], handler: IHandler, name: str | None, loop: EventLoop | None
    ) -> ChannelPipeline:
        with self._lock:
            index = position()
            new = self._new_context(handler, name, loop)
            self._contexts = [*self._contexts[:index], new, *self._contexts[index:]]
        self._apply(None, new)
        return self

    def _new_context(
        self, handler: Any, name: str | None, loop: EventLoop | None, replacing: HandlerContext | None = None
    ) -> HandlerContext:
        if isinstance(handler, type) or not hasattr(handler, "handler_added"):
            raise TypeError(f"{handler!r} is not a handler: pass an instance of a Handler subclass")
        taken = {ctx.name for ctx in self._contexts if ctx is not replacing}
        if name is None:
            stem = type(handler).__name__
            name = next(free for n in itertools.count() if (free := f"{stem}#{n}" if n else stem) not in taken)
        elif name in taken:
            raise ValueError(f"the pipeline already has a handler named {name!r}")
        if not getattr(handler, "sharable", True):
            if getattr(handler, "_in_pipeline", False):
                raise ValueError(f"a {type(handler).__name__} keeps one channel's state: make a new one for each use")
            handler._in_pipeline = True
        return HandlerContext(self, name, handler, loop)

    def _apply(self, old: HandlerContext | None, *new: HandlerContext) -> None:
        if self._started:
            self.channel.loop.run(self._change, old, *new)

    def _change(self, old: HandlerContext | None, *new: HandlerContext) -> None:
        fresh = [ctx for ctx in new if not ctx._added and ctx in self._contexts]
        for ctx in fresh:
            ctx.loop = ctx._pinned or self.channel.loop
            ctx._added = True
        self._relink()
        if old is not None:
            old.is_removed = True
            old._unlink()
            if fresh:
                old._next = old._previous = fresh[0]
        for ctx in fresh:
            ctx.loop.run(self._introduce, ctx)
        if old is not None and old._added:
            old.loop.run(self._retire, old)

    def _relink(self) -> None:
        with self._lock:
            chain = [self.head, *(ctx for ctx in self._contexts if ctx._added), self.tail]
            for before, after in itertools.pairwise(chain):
                before._next, after._previous = after, before
            for ctx in chain:
                ctx._link()

    def _introduce(self, ctx: HandlerContext) -> None:
        if ctx._retired:
            return
        try:
            ctx.handler.handler_added(ctx)
        except Exception as error:
            # A channel with half a pipeline might lack the very handler that guards it.
            self.head.fire_exception_caught(error)
            self.channel.abort()

    def _retire(self, ctx: HandlerContext) -> None:
        ctx._retired = True
        try:
            ctx.handler.handler_removed(ctx)
        except Exception as error:
            ctx.fire_exception_caught(error)


def _try_execute(loop: EventLoop, task: Callable[..., object], *args: Any) -> bool:
    try:
        loop.execute(task, *args)
    except RejectedError:
        return False
    return True
