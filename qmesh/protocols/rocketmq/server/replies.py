"""Request and reply: a reply isn't stored, but passed straight to the producer that waits for it."""

from typing import Final

from qmesh.broker import Right
from qmesh.protocols.rocketmq.server.connection import Connection
from qmesh.protocols.rocketmq.server.requests import Handlers
from qmesh.protocols.rocketmq.wire.codes import SEND_FIELDS, Request, Response
from qmesh.protocols.rocketmq.wire.errors import Refusal, quoted
from qmesh.protocols.rocketmq.wire.frames import Command
from qmesh.protocols.rocketmq.wire.properties import Property, find_property

_PUSH_SECONDS: Final = 10.0


def _pass_on(connection: Connection, request: Command) -> None:
    connection.topics.rights.check_topic(Right.WRITE, connection.reply_topic)
    fields = {SEND_FIELDS.get(name, name): value for name, value in request.fields.items()}
    client_id = find_property(fields.get("properties", ""), Property.REPLY_TO_CLIENT) or ""
    requester = connection.shared.by_client_id.get(client_id)
    if requester is None or not requester.is_reading:
        raise Refusal(Response.SYSTEM_ERROR, f"the requester {quoted(client_id)} is not connected, or not reading")
    if not requester.may_get_replies:
        raise Refusal(
            Response.NO_PERMISSION,
            f"the requester {quoted(client_id)} may not get replies: its user needs read on the topic "
            f"{connection.reply_topic}",
        )
    fields |= {
        "bornHost": "{}:{}".format(*connection.born_host),
        "storeHost": "{}:{}".format(*requester.store_host),
        "storeTimestamp": str(connection.session.broker.scheduler.now_ms()),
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


HANDLERS: Handlers = {Request.SEND_REPLY_MESSAGE: _pass_on, Request.SEND_REPLY_MESSAGE_V2: _pass_on}
