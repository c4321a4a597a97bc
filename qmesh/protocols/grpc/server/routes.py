"""Routes and assignments. Both lead back to the address that the client used, so nothing has to be advertised."""

from typing import Any, Final

from qmesh.broker import Broker, Topic
from qmesh.protocols.grpc.server.client import Client
from qmesh.protocols.grpc.server.errors import OK
from qmesh.protocols.grpc.server.methods import Method, end_when_synced, group_name, topic_name
from qmesh.protocols.grpc.server.transport import Call
from qmesh.protocols.grpc.wire.codes import Code, MessageType, Permission, Refusal
from qmesh.protocols.grpc.wire.schema import CLASSES, Proto

NEW_TOPIC_QUEUES: Final = 4

_REQUEST_BYTES_MAX: Final = 4096
_ANY_QUEUE: Final = -1
_PERMISSIONS: Final = {
    (False, False): Permission.NONE,
    (True, False): Permission.READ,
    (False, True): Permission.WRITE,
    (True, True): Permission.READ_WRITE,
}


class Routes:
    """The broker chooses the queue of each send, and each poll looks at all. So a topic is shown as one queue."""

    def __init__(self, broker: Broker, broker_name: str) -> None:
        self._topics = broker.topics
        self._broker_name = broker_name
        self.methods = {
            "QueryRoute": Method(CLASSES["QueryRouteRequest"], self._route, _REQUEST_BYTES_MAX),
            "QueryAssignment": Method(CLASSES["QueryAssignmentRequest"], self._assignment, _REQUEST_BYTES_MAX),
        }

    def _route(self, client: Client, call: Call, request: Proto) -> None:
        """An SDK won't start without its topics' routes, so a missing topic is made now, as a send would make it."""
        name = topic_name(request.topic)
        client.topics.rights.check_sees_topic(name)
        is_missing = self._topics.get(name) is None and client.topics.rights.may_write(name)
        topic = client.topics.writable(name, NEW_TOPIC_QUEUES) if is_missing else client.topics.visible(name)
        if client.is_producer:  # One that has reconnected may name its topics in no other way for ten minutes.
            client.offer_to_check(name)
        response = CLASSES["QueryRouteResponse"](status=OK, message_queues=[self._queue(topic, request, 0)])
        if is_missing:
            end_when_synced(client, call, response.SerializeToString())
        else:
            call.end(response.SerializeToString())

    def _assignment(self, client: Client, call: Call, request: Proto) -> None:
        name = topic_name(request.topic)
        client.topics.check_member(group_name(request.group), (name,))
        queue = self._queue(client.topics.readable(name), request, _ANY_QUEUE)
        call.end(
            CLASSES["QueryAssignmentResponse"](status=OK, assignments=[{"message_queue": queue}]).SerializeToString()
        )

    def _queue(self, topic: Topic, request: Proto, queue_id: int) -> dict[str, Any]:
        if not request.endpoints:
            raise Refusal(Code.ILLEGAL_ACCESS_POINT, "the request must name the endpoints that the client uses")
        return {
            "topic": request.topic,
            "id": queue_id,
            "permission": _PERMISSIONS[topic.settings.is_readable, topic.is_writable],
            "broker": {"name": self._broker_name, "endpoints": request.endpoints},
            "accept_message_types": list(MessageType),
        }
