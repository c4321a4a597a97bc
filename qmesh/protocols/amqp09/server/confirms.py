"""Publisher confirms: one frame for all that a channel put into one sync."""

from __future__ import annotations

from collections import deque
from functools import partial
from typing import TYPE_CHECKING

from qmesh.protocols.amqp09.wire import methods as m
from qmesh.protocols.amqp09.wire.frames import ack_frame

if TYPE_CHECKING:
    from qmesh.protocols.amqp09.server.channel import AmqpChannel


class Confirms:
    def __init__(self, channel: AmqpChannel) -> None:
        self._channel = channel
        self._published = self._synced = self._confirmed = 0  # the last tag to have got that far
        self._rejected: deque[int] = deque()

    @property
    def unconfirmed_count(self) -> int:
        return self._published - self._confirmed

    def add(self, count: int, rejected: list[int]) -> None:
        """Note that `count` messages were just routed, and the indexes of those to nack."""
        if rejected:
            self._rejected.extend(self._published + 1 + index for index in rejected)
        self._published += count
        self._channel.broker.message_stats.add("publish_for_confirm", count)
        self._channel.broker.when_synced(partial(self._note_synced, self._published))

    def _note_synced(self, tag: int) -> None:
        is_first = self._synced == self._confirmed
        self._synced = tag
        if tag == self._published:
            self._confirm()
        elif is_first:  # the same sync may have more for us
            self._channel.broker.loop.execute(self._confirm)

    def _confirm(self) -> None:
        channel = self._channel
        if not channel.is_open:
            return
        while self._rejected and self._rejected[0] <= self._synced:
            tag = self._rejected.popleft()
            self._acknowledge(tag - 1)
            channel.send(m.BasicNack(tag))
            self._confirmed = tag
        self._acknowledge(self._synced)
        channel.flow.flush()

    def _acknowledge(self, tag: int) -> None:
        if tag > self._confirmed:
            self._channel.message_stats.add_up("confirm", tag - self._confirmed)
            self._channel.flow.reply(ack_frame(self._channel.number, tag, multiple=tag > self._confirmed + 1))
            self._confirmed = tag
