"""A follower's side of one link to the leader."""

from collections.abc import Callable
from functools import partial

from msgspec.structs import replace
from zope.interface import implementer

from qmesh.replication import messages
from qmesh.replication.cluster_state import Member
from qmesh.replication.context import NodeContext
from qmesh.replication.interfaces import IConnector, ILinkHandler
from qmesh.replication.mirror import BadRequestError, is_out_of_space


@implementer(ILinkHandler)
class Follower:
    """Hands the leader's requests to the mirror, and answers its pings.

    `ended` is called once, with a problem to report or with None.
    """

    def __init__(
        self,
        context: NodeContext,
        connector: IConnector,
        leader: Member,
        manifest: messages.Manifest,
        ended: Callable[[str | None], None],
    ) -> None:
        self.leader = leader
        self.is_open = True
        self.is_welcomed = self.is_live = self.has_full_disk = False
        self.lag_bytes = 0
        self.heard = context.now()
        self.promised_until: float | None = None
        """Until when this node must not stand for election, once the leader has had its say in that."""
        self._context = context
        self._ended = ended
        self._has_failed = False  # on the disk thread
        self._link = connector.connect(leader.address, self)
        context.damaged &= {file.segment.base for file in manifest.files}
        files = [
            replace(each, is_damaged=True) if each.segment.base in context.damaged else each for each in manifest.files
        ]
        member, manifest = context.mirror.member, replace(manifest, files=files)
        self._link.send(
            messages.Hello(context.node, member.folder_id, member.set_id, member.epoch, member.generation, manifest)
        )

    def report_damage(self, base: int) -> None:
        self._link.send(messages.Damaged(base))

    def close(self, problem: str | None = None) -> None:
        if self.is_open:
            self.is_open = self.is_live = False
            self._link.close()
            self._ended(problem)

    def message_received(self, message: messages.Message) -> None:
        context = self._context
        now = self.heard = context.now()
        match message:
            case messages.Request():
                self.is_welcomed = True
                apply, done = partial(self._apply, message), partial(self._applied, message)
                context.workers.run(context.workers.sync, apply, done, self._failed)
            case messages.Ping(sent, lag_bytes):
                self.promised_until, self.lag_bytes = now + context.settings.lease_seconds, lag_bytes
                self._link.send(messages.Pong(sent))
            case messages.StepDown(successor):
                if self.promised_until is not None:  # or else the promise that stands was made to another leader
                    is_first = successor in (None, context.node)
                    self.promised_until = now if is_first else now + context.settings.lease_seconds / 2
                self.close()
            case messages.Reload():
                context.reload().addCallback(lambda report: self._link.send(messages.Reloaded(report)))
            case messages.Refusal(reason):
                self.close(f"the leader, {self.leader.node!r}, has closed the link, since {reason}")

    def link_closed(self, reason: str) -> None:
        self.close(f"there is no link to the leader, {self.leader.node!r} at {self.leader.address}: {reason}")

    def _apply(self, request: messages.Request) -> None:
        if not self._has_failed:  # what follows a failed request would leave a hole
            self._has_failed = True
            self._context.mirror.apply(request)
            self._has_failed = False

    def _applied(self, request: messages.Request, _: None) -> None:
        if isinstance(request, messages.Install):
            self._context.damaged -= {segment.base for segment in request.install + request.delete}
        if self.is_open:
            self.is_live |= isinstance(request, messages.Resume)
            self._link.send(messages.Done())

    def _failed(self, error: Exception) -> None:
        if is_out_of_space(error):
            self.has_full_disk = True
            self.close(self._context.mirror.describe_full_disk())
        elif isinstance(error, BadRequestError):
            self.close(str(error))
        else:
            self._context.fail(error)
