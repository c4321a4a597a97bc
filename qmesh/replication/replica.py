"""The leader's side of the link to one follower.

The follower is first brought up to date from the leader's files, while the log goes on. Once little is left, the log
waits for it, so that it can close the gap. From then on it is live: it gets each step as the leader's own disk does.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Protocol

from twisted.internet.defer import Deferred
from zope.interface import implementer

from qmesh.broker.settings import ReloadReport
from qmesh.broker.store import DamageError
from qmesh.broker.store.segments import Segment
from qmesh.replication import messages, plan
from qmesh.replication.context import NodeContext, Signal
from qmesh.replication.interfaces import ILink, ILinkHandler
from qmesh.replication.leader_files import CompactedError, LeaderFiles
from qmesh.replication.messages import SegmentFile

_PIECES_WAITED_FOR = 8  # the log waits for a follower that lacks no more than this


class Source(Protocol):
    """The leader, as a replica sees it."""

    files: LeaderFiles
    position: int
    """How far the log is committed."""
    compactions: int
    in_flight: tuple[messages.Request, int] | None
    """The step after `position`, and its end."""

    def hello_received(self, replica: Replica) -> None: ...

    def may_wait_for(self, replica: Replica) -> bool: ...

    def advance(self) -> None: ...

    def copy_failed(self, replica: Replica) -> None: ...

    def replica_changed(self, replica: Replica) -> None: ...


@implementer(ILinkHandler)
class Replica:
    hello: messages.Hello

    def __init__(self, context: NodeContext, leader: Source, link: ILink) -> None:
        self.is_open = True
        self.has_said_hello = False
        self.is_waited_for = False
        self.is_live = False
        self.position = 0
        """How far it has synced the log, once it is live."""
        self.generation = -1
        """Of the in-sync set, as far as it has stored."""
        self.compactions = -1
        """How many passes of compaction it has mirrored."""
        self.lag_bytes = 0
        """What it lacks, until it is live."""
        self.heard = self.created = context.now()
        self.pinged = float("-inf")
        """When the last ping that it answered was sent."""
        self._context = context
        self._leader = leader
        self._link = link
        self._files: dict[int, SegmentFile] = {}
        self._unanswered: deque[tuple[float, Callable[[], object]]] = deque()
        self._reloads: deque[Deferred[ReloadReport]] = deque()
        self._has_work = Signal()

    @property
    def has_damage(self) -> bool:
        return any(file.is_damaged for file in self._files.values())

    def is_overdue(self, now: float) -> bool:
        """Whether it has been silent, or has kept a request waiting, for longer than a lease."""
        since = min(self.heard, self._unanswered[0][0]) if self._unanswered else self.heard
        return now - since > self._context.settings.lease_seconds

    def send(self, message: messages.Message) -> None:
        self._link.send(message)

    def close(self, last_words: messages.Message | None = None) -> None:
        if self.is_open:
            if last_words is not None:
                self._link.send(last_words)
            self._link.close()
            self.link_closed("")

    def welcome(self, welcome: messages.Welcome) -> None:
        self._files = {file.segment.base: file for file in self.hello.manifest.files}
        self.is_waited_for = welcome.is_in_sync
        self.store_generation(welcome)
        self._context.spawn(self._run())

    def store_generation(self, request: messages.Welcome | messages.Generation) -> None:
        def stored() -> None:
            self.generation = request.generation
            self._leader.advance()

        self._request(request, stored)

    def send_step(self, step: messages.Request, end: int) -> None:
        def synced() -> None:
            self.position = end
            self._leader.advance()

        if isinstance(step, messages.RollStep):
            self._files[step.segment.base] = SegmentFile(step.segment, 0)
        self._request(step, synced)

    def reload(self) -> Deferred[ReloadReport]:
        self._reloads.append(answer := Deferred[ReloadReport]())
        self._link.send(messages.Reload())
        return answer

    def look_again(self) -> None:
        """Compare the files once more."""
        self._has_work.set()

    def message_received(self, message: messages.Message) -> None:
        self.heard = self._context.now()
        match message:
            case messages.Done() if self._unanswered:
                self._unanswered.popleft()[1]()
            case messages.Pong(sent):
                self.pinged = sent
            case messages.Hello() if not self.has_said_hello:
                self.hello, self.has_said_hello = message, True
                self._leader.hello_received(self)
            case messages.Reloaded(report) if self._reloads:
                self._reloads.popleft().callback(report)
            case messages.Damaged(base):
                if base in self._files:
                    self._files[base].is_damaged = True
                    self.look_again()
            case _:
                self.close(messages.Refusal(f"it did not expect {type(message).__name__}"))

    def link_closed(self, reason: str) -> None:
        self.is_open = self.is_live = self.is_waited_for = False
        self._unanswered.clear()
        self._leader.replica_changed(self)
        while self._reloads:
            self._reloads.popleft().callback(ReloadReport(self.hello.node, error="its link closed: see its log"))

    def _request(self, request: messages.Request, done: Callable[[], object]) -> None:
        if self.is_open:
            self._unanswered.append((self._context.now(), done))
            self._link.send(request)

    def _call(self, request: messages.Request) -> Deferred[None]:
        """It never fires if the link closes, which ends the coroutine that waits."""
        answered: Deferred[None] = Deferred()
        self._request(request, lambda: answered.callback(None))
        return answered

    async def _run(self) -> None:
        while self.is_open:
            try:
                if self.is_live:
                    await self._mirror_compaction()
                    await self._has_work.wait()
                else:
                    await self._catch_up()
            except CompactedError:
                pass
            except (DamageError, OSError) as error:
                self.close(messages.Refusal(f"it can't read its own copy: {error}"))
                self._leader.copy_failed(self)

    async def _catch_up(self) -> None:
        leader, was_waited_for = self._leader, self.is_waited_for
        position, compactions = leader.position, leader.compactions
        files = await leader.files.up_to(position)
        true_sizes = plan.cut_short(files, self._files, leader.files.epoch_starts)
        self._context.damaged |= true_sizes.keys()
        for file in files:  # so that the follower's whole copy stays
            file.size = true_sizes.get(file.segment.base, file.size)
        changes = plan.plan_catch_up(files, self._files)
        self.lag_bytes = plan.bytes_to_copy(changes)
        is_near = self.lag_bytes <= _PIECES_WAITED_FOR * self._context.settings.piece_bytes
        if is_near and not was_waited_for and self.is_open and leader.may_wait_for(self):
            self.is_waited_for = True
            return
        await self._carry_out(changes)
        if was_waited_for:  # so the log has stood still
            await self._call(messages.Resume(files[-1].segment))
            self._files[files[-1].segment.base].is_indexed = False
            self.is_live, self.position, self.compactions = True, position, compactions
            if leader.in_flight is not None:
                self.send_step(*leader.in_flight)
            leader.replica_changed(self)
        else:
            await self._copy_indexes(files)
            if is_near:
                await self._has_work.wait()

    async def _mirror_compaction(self) -> None:
        leader = self._leader
        compactions = leader.compactions
        files = await leader.files.up_to(leader.position)
        await self._carry_out(plan.plan_compaction(files, self._files))
        self.compactions = compactions
        leader.advance()
        await self._copy_indexes(files)

    async def _carry_out(self, changes: list[plan.Change]) -> None:
        for change in changes:
            if isinstance(change, messages.Truncate):
                await self._call(change)
                self._forget(change.delete)
                self._set_size(change.last, change.size)
            elif isinstance(change, plan.Extension):
                await self._copy(change.file, change.place, in_place=True)
            elif not self._is_beyond_mending(change):
                for file in change.copy:
                    await self._copy(file, 0, in_place=False)
                await self._call(messages.Install([file.segment for file in change.copy], change.delete))
                self._forget(change.delete)
                self._files |= {file.segment.base: SegmentFile(file.segment, file.size) for file in change.copy}

    def _is_beyond_mending(self, replacement: plan.Replacement) -> bool:
        """Whether the leader's copy of a segment is damaged too, or shorter, so that the follower's should stay."""
        match replacement:
            case plan.Replacement([file], []) if file.segment.base in self._context.damaged:
                theirs = self._files.get(file.segment.base)
                return theirs is not None and theirs.segment == file.segment and not 0 < theirs.size < file.size
        return False

    async def _copy(self, file: SegmentFile, place: int, in_place: bool) -> None:
        while place < file.size:
            try:
                data = await self._leader.files.piece(file, place)
            except (DamageError, OSError):
                self._context.damaged.add(file.segment.base)
                raise
            await self._call(messages.Piece(file.segment, place, data, in_place))
            place += len(data)
            self.lag_bytes = max(self.lag_bytes - len(data), 0)
            if in_place:
                self._set_size(file.segment, place)

    async def _copy_indexes(self, files: list[SegmentFile]) -> None:
        """Without them, a new leader would have to parse each segment before it could serve from it."""
        for file in files:
            theirs = self._files[file.segment.base]
            if file.is_indexed and not theirs.is_indexed:
                await self._copy_index(file.segment, of_keys=False)
                theirs.is_indexed = True
            if file.has_key_index and not theirs.has_key_index:
                await self._copy_index(file.segment, of_keys=True)
                theirs.has_key_index = True

    async def _copy_index(self, segment: Segment, of_keys: bool) -> None:
        place = 0
        while data := await self._leader.files.index_piece(segment, place, of_keys):
            await self._call(messages.IndexPiece(segment, place, data, of_keys))
            place += len(data)

    def _set_size(self, segment: Segment, size: int) -> None:
        file = self._files[segment.base]
        file.size, file.is_indexed, file.has_key_index = size, False, False

    def _forget(self, segments: list[Segment]) -> None:
        for segment in segments:
            del self._files[segment.base]
