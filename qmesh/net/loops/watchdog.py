"""Warns about code that blocks a loop. It looks from a thread of its own, so handlers pay nothing for it."""

from __future__ import annotations

import sys
import threading
import traceback
from time import monotonic
from types import FrameType
from typing import TYPE_CHECKING

from twisted.logger import Logger

from qmesh.net.fork import abandon_in_child

if TYPE_CHECKING:
    from qmesh.net.loops.threaded import ThreadEventLoop

_log = Logger("qmesh.net")


class Watchdog:
    """One thread for all loops, which lives as long as any of them does."""

    def __init__(self) -> None:
        self.abandon()
        abandon_in_child(self)

    def abandon(self) -> None:
        self._changed = threading.Condition()
        self._reported_turns: dict[ThreadEventLoop, float | None] = {}
        self._thread: threading.Thread | None = None

    def watch(self, loop: ThreadEventLoop) -> None:
        if loop.blocked_warning is None:
            return
        with self._changed:
            self._reported_turns[loop] = None
            self._changed.notify_all()
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="qmesh-watchdog", daemon=True)
                self._thread.start()

    def forget(self, loop: ThreadEventLoop) -> None:
        with self._changed:
            self._reported_turns.pop(loop, None)
            if self._reported_turns or (thread := self._thread) is None:
                return
            self._thread = None
            self._changed.notify_all()
        thread.join()

    def _run(self) -> None:
        with self._changed:
            while self._thread is threading.current_thread():
                self._changed.wait(min(self._check(loop) for loop in self._reported_turns))

    def _check(self, loop: ThreadEventLoop) -> float:
        """Report each long turn once. Returns how soon to look again."""
        assert loop.blocked_warning is not None
        since = loop.busy_since
        if since is not None and since != self._reported_turns[loop] and monotonic() - since > loop.blocked_warning:
            self._reported_turns[loop] = since
            frame = sys._current_frames()[loop.thread_id or 0]
            _log.warn(
                "{culprit} has blocked the event loop {loop} for {seconds:.1f} s, now at {file}:{line}. "
                "Pin slow handlers to a loop of their own.",
                culprit=_culprit(frame),
                loop=loop.name,
                seconds=monotonic() - since,
                file=frame.f_code.co_filename,
                line=frame.f_lineno,
            )
        return loop.blocked_warning / 2


def _culprit(innermost: FrameType) -> str:
    """The handler method or task that this package called last."""
    for frame, _ in traceback.walk_stack(innermost):
        if not _is_ours(frame) and frame.f_back is not None and _is_ours(frame.f_back):
            return frame.f_code.co_qualname
    return innermost.f_code.co_qualname


def _is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("qmesh.net.")


watchdog = Watchdog()
