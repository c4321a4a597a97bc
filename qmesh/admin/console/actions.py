"""Makes each of the console's forms act once, however often a browser sends it.

A page gives its forms a token. The first submission runs, and its outcome is kept. A double click or a reload sends the
same token and fields again, and gets that outcome. A token whose outcome may have been dropped is refused.
"""

import hmac
import secrets
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence

import attrs
from twisted.internet.defer import Deferred, DeferredLock

from qmesh.admin.errors import HttpError, not_found
from qmesh.broker import BrokerError, User

KEPT_PER_USER_MAX = 200


@attrs.frozen
class Report:
    """What an action did, for the page that the browser is then sent to."""

    title: str
    back: str
    back_to: str
    """The address and the name of the page to go on from."""
    text: str = "The change is on disk."
    details: Sequence[str] = ()
    trace_key: str | None = None
    """The id of the message that it published."""
    continue_at: str | None = None
    """The address of the action that does what this one has left."""


@attrs.define
class Submission:
    id: str
    serial: int
    sent_ms: int
    outcome: Report | HttpError | None = None
    lock: DeferredLock = attrs.Factory(DeferredLock)


@attrs.define
class _UserSubmissions:
    by_id: dict[str, Submission] = attrs.Factory(dict)
    expired_serial: int = 0
    """The highest token of which an outcome has been dropped."""


class Actions:
    def __init__(self) -> None:
        self._run_id = secrets.token_hex(8)  # so that a token from before a restart or a failover is not taken
        self._key = secrets.token_bytes(32)
        self._serial = 0
        self._users: dict[str, _UserSubmissions] = defaultdict(_UserSubmissions)

    def new_token(self) -> str:
        self._serial += 1
        return f"{self._run_id}-{self._serial}"

    async def run_once(
        self, user: User, token: str, content: bytes, now_ms: int, act: Callable[[], Awaitable[Report]]
    ) -> Submission:
        """Run `act` unless this token has come with this `content` before. Raises its refusal, then or now."""
        submission = self._submission(self._users[user.name], token, content, now_ms)

        async def run() -> None:
            if submission.outcome is None:
                submission.outcome = HttpError(500, "that action met a fault, and may be partly done: check first")
                try:
                    submission.outcome = await act()
                except (BrokerError, HttpError) as refusal:
                    error = refusal if isinstance(refusal, HttpError) else HttpError.of(refusal)
                    submission.outcome = HttpError(error.status, error.reason)  # without the request's frames

        await submission.lock.run(lambda: Deferred.fromCoroutine(run()))
        if isinstance(error := submission.outcome, HttpError):
            raise HttpError(error.status, error.reason)
        return submission

    def find(self, user: User, id: str) -> Submission:
        """An administrator may see anyone's, since guest can't log in again once it has made the first."""
        for name, kept in self._users.items():
            found = kept.by_id.get(id)
            if found and isinstance(found.outcome, Report) and (name == user.name or user.is_administrator):
                return found
        raise not_found("this report is no longer kept: the lists show how things are now")

    def _submission(self, kept: _UserSubmissions, token: str, content: bytes, now_ms: int) -> Submission:
        id = hmac.digest(self._key, token.encode() + b" " + content, "sha256").hex()[:32]
        if id not in kept.by_id:
            run_id, _, digits = token.partition("-")
            serial = int(digits) if digits.isdecimal() and len(digits) < 20 else 0
            if run_id != self._run_id or not kept.expired_serial < serial <= self._serial:
                raise HttpError(409, "this form has expired, so nothing was done: send it again from a fresh page")
            kept.by_id[id] = Submission(id, serial, now_ms)
            if len(kept.by_id) > KEPT_PER_USER_MAX:
                oldest = kept.by_id.pop(next(iter(kept.by_id)))
                kept.expired_serial = max(kept.expired_serial, oldest.serial)
        return kept.by_id[id]
