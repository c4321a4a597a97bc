"""Stops ordered sends to a queue after one has failed while no caller was waiting for it. Used on the loop.

The caller may have gone on sending. If those messages were stored, a resend of the failed one would arrive after them.
"""

from collections.abc import Iterable

import attrs

from qmesh.client.errors import OrderStoppedError
from qmesh.client.rocketmq.sends import Send
from qmesh.net.lean_future import LeanFuture
from qmesh.protocols.rocketmq.wire.bodies import MessageQueue

Scope = MessageQueue | str
"""A queue or, for sends that failed before they had one, their whole topic."""


@attrs.define
class _Failure:
    cause: str
    futures: list[LeanFuture[object]] = attrs.Factory(list)
    has_refused: bool = False


class OrderGuard:
    def __init__(self, is_on: bool) -> None:
        self._is_on = is_on
        self._failures: dict[Scope, _Failure] = {}

    def record(self, scope: Scope, failed: Iterable[Send], error: BaseException) -> None:
        futures = [send.future for send in failed if send.future is not None and not send.is_watched]
        if futures and self._is_on:
            self._failures.setdefault(scope, _Failure(str(error))).futures += futures

    def refusal(self, scope: Scope) -> OrderStoppedError | None:
        """The error for a new ordered send, if its queue or topic is stopped."""
        if not self._failures or (failure := self._failures.get(scope)) is None:
            return None
        # Judged only now, because a send can fail before its caller gets as far as the await.
        if not failure.has_refused and all(future.is_awaited for future in failure.futures):
            del self._failures[scope]
            return None
        failure.has_refused = True
        return OrderStoppedError(
            f"an earlier ordered send to {scope!r} failed ({failure.cause}), and this one must not overtake it: "
            "call resume_order(), then send again what failed"
        )

    def clear(self) -> None:
        self._failures.clear()
