"""A session (2.5): its links, by the handles that the client gave them, and its incoming window."""

from __future__ import annotations

from typing import TYPE_CHECKING

from qmesh.broker import AccessRefusedError, BrokerError
from qmesh.broker.connections import ChannelStatus
from qmesh.protocols.amqp.flow import rotate_consumers
from qmesh.protocols.amqp10.server.errors import Refusal, as_error, no_resuming
from qmesh.protocols.amqp10.server.inbound import InboundLink
from qmesh.protocols.amqp10.server.link_pair import RequestLink, ResponseLink, is_for_management
from qmesh.protocols.amqp10.server.nodes import open_target
from qmesh.protocols.amqp10.server.outbound import OutboundLink
from qmesh.protocols.amqp10.server.outgoing_window import OutgoingWindow
from qmesh.protocols.amqp10.server.unsettled import Unsettled
from qmesh.protocols.amqp10.wire import performatives as p
from qmesh.protocols.amqp10.wire.composites import Composite
from qmesh.protocols.amqp10.wire.decoder import Acceptances, Frame, Transfers
from qmesh.protocols.amqp10.wire.errors import AmqpError, Condition

if TYPE_CHECKING:
    from qmesh.protocols.amqp10.server.connection import Connection

HANDLE_MAX = 65_535
WINDOW = 2**30
"""In frames. Link credit and the connection's `Flow` are what hold a sender back."""

Link = InboundLink | OutboundLink | ResponseLink


class Session:
    """Our channel and handles have the same numbers as the client's."""

    def __init__(self, connection: Connection, channel: int, begin: p.Begin) -> None:
        self.connection = connection
        self.channel = channel
        self.message_stats = connection.core.open_channel(channel)
        self.outgoing = OutgoingWindow(connection, begin.incoming_window)
        self.unsettled = Unsettled(self)
        self._links: dict[int, Link | None] = {}
        """None stands for one that we have detached and the client has not."""
        self.response_links: dict[str, ResponseLink] = {}
        """The links from the management node, by name."""
        self._handle_max = min(begin.handle_max, HANDLE_MAX)
        self._next_incoming_id = self._window_start = begin.next_outgoing_id
        self.send(
            p.Begin(
                remote_channel=channel,
                next_outgoing_id=0,
                incoming_window=WINDOW,
                outgoing_window=WINDOW,
                handle_max=self._handle_max,
            )
        )

    def status(self) -> ChannelStatus:
        return ChannelStatus(unacked_count=len(self.unsettled.by_id))

    def receive(self, command: Frame | Transfers | Acceptances) -> None:
        match command:
            case Transfers(_, handle, transfers):
                if link := self._inbound_link(handle, len(transfers)):
                    link.take_last_frames(transfers)
            case Acceptances(_, ranges):
                self.unsettled.accept(ranges)
            case Frame(_, p.Transfer() as transfer, payload):
                if link := self._inbound_link(transfer.handle, 1):
                    link.take_frame(transfer, payload)
            case Frame(_, p.Disposition() as disposition):
                if disposition.role is p.RECEIVER:  # as a receiver we settle first, and need hear no more
                    self.unsettled.dispose(disposition)
            case Frame(_, p.Flow() as flow):
                self._take_flow(flow)
            case Frame(_, p.Attach() as attach):
                self._attach(attach)
            case Frame(_, p.Detach(handle, closed)):
                if (detached := self._link(handle)) is not None:
                    self._stop(detached)
                    self.send(p.Detach(handle, closed))
                del self._links[handle]
                self.connection.link_count -= 1
            case Frame(_, other):
                raise AmqpError(Condition.ILLEGAL_STATE, f"{type(other).__name__} is out of place in a session")

    def send(self, performative: Composite) -> None:
        self.connection.send(self.channel, performative)

    def send_flow(
        self, handle: int | None = None, count: int | None = None, credit: int | None = None, drain: bool = False
    ) -> None:
        self._window_start = self._next_incoming_id
        self.send(
            p.Flow(
                next_incoming_id=self._next_incoming_id & p.SERIAL_MASK,
                incoming_window=WINDOW,
                next_outgoing_id=self.outgoing.next_frame_id & p.SERIAL_MASK,
                outgoing_window=WINDOW,
                handle=handle,
                delivery_count=count and count & p.SERIAL_MASK,
                link_credit=credit,
                drain=drain,
            )
        )

    def detach(self, link: Link, refusal: Refusal) -> None:
        if self._links.get(link.handle) is link:
            self._stop(link)
            self.connection.note_refusal(refusal)
            self.send(p.Detach(link.handle, closed=True, error=as_error(refusal)))

    def resume(self) -> None:
        self.outgoing.send_withheld()
        rotate_consumers(self._links)
        for link in list(self._links.values()):
            if link is not None:
                link.resume()

    def review_senders(self) -> None:
        """Detach the links whose address the user may no longer publish to."""
        for link in [each for each in self._links.values() if isinstance(each, InboundLink)]:
            try:
                link.check_rights()
            except AccessRefusedError as error:
                self.detach(link, error)

    def release(self, broker_is_stopping: bool = False) -> None:
        self.outgoing.close()
        links, self._links = self._links, {}
        self.connection.link_count -= len(links)
        for link in links.values():
            if link is not None:
                link.stop(broker_is_stopping)
        self.unsettled.abandon(broker_is_stopping=broker_is_stopping)
        del self.unsettled  # It refers back to us, and a cycle would wait for the garbage collector.

    def _link(self, handle: int) -> Link | None:
        if handle not in self._links:
            raise AmqpError(Condition.UNATTACHED_HANDLE, f"handle {handle} names no link: attach one first")
        return self._links[handle]

    def _inbound_link(self, handle: int, frame_count: int) -> InboundLink | None:
        self._next_incoming_id += frame_count
        if self._next_incoming_id - self._window_start > WINDOW // 2:
            self.send_flow()
        link = self._link(handle)
        if link is not None and not isinstance(link, InboundLink):
            raise AmqpError(Condition.ILLEGAL_STATE, f"link {handle} is for receiving: attach a sender")
        return link

    def _take_flow(self, flow: p.Flow) -> None:
        was_shut = self.outgoing.window <= 0
        self.outgoing.set_window(flow.next_incoming_id or 0, flow.incoming_window)
        if was_shut:
            self.resume()
        if flow.handle is None:
            if flow.echo:
                self.send_flow()
        elif link := self._link(flow.handle):
            link.take_flow(flow)

    def _attach(self, attach: p.Attach) -> None:
        handle, connection = attach.handle, self.connection
        if handle in self._links:
            raise AmqpError(Condition.HANDLE_IN_USE, f"handle {handle} names a link already")
        if handle > self._handle_max:
            raise AmqpError(Condition.FRAMING_ERROR, f"handle {handle} is above handle-max, {self._handle_max}")
        if connection.link_count >= (most := connection.broker.settings.consumers_max):
            reason = f"a connection may have {most} links: open another, or raise consumers_max"
            raise AmqpError(Condition.RESOURCE_LIMIT_EXCEEDED, reason)
        connection.link_count += 1
        self._links[handle] = None
        answer = p.Attach(attach.name, handle, not attach.role, attach.snd_settle_mode)
        if answer.role is p.SENDER:
            answer.rcv_settle_mode, answer.initial_delivery_count = attach.rcv_settle_mode, 0
        try:
            if attach.unsettled:
                raise no_resuming()
            link = self._open_link(attach)
        except (AmqpError, BrokerError) as refusal:
            connection.note_refusal(refusal)
            self.send(answer)  # with no terminus, which says that a detach follows (2.6.3)
            self.send(p.Detach(handle, closed=True, error=as_error(refusal)))
            return
        self._links[handle] = link
        link.describe(attach, answer)
        self.send(answer)
        link.resume()

    def _open_link(self, attach: p.Attach) -> Link:
        if is_for_management(attach):
            return RequestLink(self, attach) if attach.role is p.SENDER else ResponseLink(self, attach)
        if attach.role is p.SENDER:
            return InboundLink(self, attach, open_target(self.connection.core, attach.target))
        return OutboundLink(self, attach)

    def _stop(self, link: Link) -> None:
        self._links[link.handle] = None
        link.stop()
        if isinstance(link, OutboundLink):
            self.unsettled.abandon(link)
