"""Request and reply: a reply isn't stored, but passed straight to the producer that waits for it."""

from typing import Final

from qmesh.broker import Broker
from qmesh.protocols.rocketmq.server.connection import Connection
from qmesh.protocols.rocketmq.server.members import Members
from qmesh.protocols.rocketmq.server.requests import Handlers
from qmesh.protocols.rocketmq.wire.codes import SEND_FIELDS, Request, Response
from qmesh.protocols.rocketmq.wire.errors import Refusal, quoted
from qmesh.protocols.rocketmq.wire.frames import Command
from qmesh.protocols.rocketmq.wire.properties import Property, find_property

_PUSH_SECONDS: Final = 10.0


class Replies:
    def __init__(self, broker: Broker, members: Members) -> None:
        self._scheduler = broker.scheduler
        self._members = members
        self.handlers: Handlers = {
            Request.SEND_REPLY_MESSAGE: self._pass_on,
            Request.SEND_REPLY_MESSAGE_V2: self._pass_on,
        }

    def _pass_on(self, connection: Connection, request: Command) -> None:
        fields = {SEND_FIELDS.get(name, name): value for name, value in request.fields.items()}
        client_id = find_property(fields.get("properties", ""), Property.REPLY_TO_CLIENT) or ""
        requester = self._members.client(client_id)
        if requester is None or not requester.channel.is_writable:
            raise Refusal(Response.SYSTEM_ERROR, f"the requester {quoted(client_id)} is not connected, or not reading")
        if not requester.may_get_replies:
            raise Refusal(
                Response.NO_PERMISSION,
                f"the requester {quoted(client_id)} may not get replies: its user needs read on the topic "
                f"{connection.catalog.reply_topic}",
            )
        fields |= {
            "bornHost": "{}:{}".format(*connection.born_host),
            "storeHost": "{}:{}".format(*requester.store_host),
            "storeTimestamp": str(self._scheduler.now_ms()),
        }
        size = len(request.body)

        def pushed(outcome: Command | Exception) -> None:
            connection.end_work(size)
            if isinstance(outcome, Command) and outcome.code == Response.SUCCESS:
                answer = {"msgId": "0", "queueId": fields.get("queueId", "0"), "queueOffset": "0"}
                connection.answer(request, request.reply(fields=answer))
            else:
                cause = outcome.remark if isinstance(outcome, Command) else outcome
                remark = f"the requester {quoted(client_id)} did not take the reply: {cause}"
                connection.refuse(request, Refusal(Response.SYSTEM_ERROR, remark))

        connection.begin_work(size)
        requester.call(Command(Request.PUSH_REPLY_MESSAGE_TO_CLIENT, fields, request.body), pushed, _PUSH_SECONDS)
