"""Stores the plain sends of one read together, and answers every send once it is on disk."""

import functools
from operator import attrgetter
from typing import NamedTuple

from qmesh.broker import Broker, BrokerError, Message, Topic
from qmesh.protocols.rocketmq.remoting import RequestHandler
from qmesh.protocols.rocketmq.server.connection import REQUEST_BYTES_MIN, Connection
from qmesh.protocols.rocketmq.server.server_connection import as_refusal
from qmesh.protocols.rocketmq.wire.frames import Command, encode_send_responses

_Answer = tuple[Connection, bytes, int]  # Responses, and what their requests count for.
_position, _body_bytes = attrgetter("position"), attrgetter("body_bytes")


class SendBatch(NamedTuple):
    """One connection's sends to one queue."""

    topic: Topic
    messages: list[Message]
    requests: list[Command]


class SendBatcher:
    """Gathers sends in `batches`, and stores them at the end of a read or before any other kind of request."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._sync = -1
        self._answers: list[_Answer] = []
        self.batches: dict[tuple[Connection, str, int], SendBatch] = {}
        """By topic and queue id."""

    def store(self) -> None:
        if not self.batches:
            return
        batches, self.batches = self.batches, {}
        for (connection, _, queue_id), (topic, messages, requests) in batches.items():
            try:
                first = topic.publish_all(queue_id, messages)
            except BrokerError as error:
                for request in requests:
                    connection.refuse(request, as_refusal(error))
                continue
            positions = list(map(_position, messages))
            frames = encode_send_responses(requests, positions, connection.packed_store_host, queue_id, first)
            size = sum(map(_body_bytes, messages)) + REQUEST_BYTES_MIN * (len(messages) - 1)
            self.confirm(connection, frames, len(messages), size)

    def after_store(self, handler: RequestHandler) -> RequestHandler:
        """Keep a request from overtaking the sends before it."""

        def handle(connection: Connection, request: Command) -> Command | None:
            if self.batches:
                self.store()
            return handler(connection, request)

        return handle

    def confirm(self, connection: Connection, frames: bytes, count: int, size: int) -> None:
        """Send `frames` once the `count` messages that were just stored have been synced."""
        broker = self._broker
        broker.traffic.published += count
        broker.traffic.routed += count
        if self._sync != broker.store.batch:
            self._sync, self._answers = broker.store.batch, []
            broker.when_synced(functools.partial(_answer_all, self._answers))
        self._answers.append((connection, frames, size))
        connection.begin_work(size)
        if broker.alarm.congested:
            connection.pause()  # Until its answers are out.


def _answer_all(answers: list[_Answer]) -> None:
    for connection, frames, size in answers:
        if frames:
            connection.send_frame(frames)
        connection.end_work(size)
    answers.clear()
