"""What a consumer does with a receipt handle: acknowledge, change the invisibility, or give the message up."""

from typing import Final

from qmesh.broker.groups.receipts import ReceiptHandle
from qmesh.broker.topics.errors import InvalidHandleError
from qmesh.protocols.grpc.server.client import Client
from qmesh.protocols.grpc.server.errors import OK, status_of
from qmesh.protocols.grpc.server.methods import OK_RESPONSE, Method, awaiting, fail, group_name, topic_name
from qmesh.protocols.grpc.server.receiving import invisible_ms_of
from qmesh.protocols.grpc.server.renewals import Held
from qmesh.protocols.grpc.server.telemetry import retry_delays_ms
from qmesh.protocols.grpc.server.transport import Call
from qmesh.protocols.grpc.wire.codes import Code, Refusal
from qmesh.protocols.grpc.wire.schema import CLASSES, Proto

ACK_COUNT_MAX: Final = 1024

_ACK_BYTES_MAX: Final = 256 * 1024
_INVALID: Final = status_of(InvalidHandleError())
_MIXED: Final = {"code": Code.MULTIPLE_RESULTS, "message": "some of the receipt handles are not valid"}


def _ack(client: Client, call: Call, request: Proto) -> None:
    group, topic, entries = group_name(request.group), topic_name(request.topic), request.entries
    if not 0 < len(entries) <= ACK_COUNT_MAX:
        raise Refusal(Code.BAD_REQUEST, f"an acknowledgement has 1 to {ACK_COUNT_MAX} entries, and not {len(entries)}")
    handles = [ReceiptHandle.parse(entry.receipt_handle) for entry in entries]

    def answer(results: list[bool]) -> None:
        response = CLASSES["AckMessageResponse"](status=OK if all(results) else _MIXED if any(results) else _INVALID)
        for entry, is_valid in zip(entries, results, strict=True):
            status = OK if is_valid else _INVALID
            response.entries.add(message_id=entry.message_id, receipt_handle=entry.receipt_handle, status=status)
        call.end(response.SerializeToString())

    client.topics.pops.ack(group, topic, handles).addCallback(answer).addErrback(fail, call)
    for handle in handles:
        client.renewals.discard(Held(group, topic, handle))


async def _change_invisibility(client: Client, request: Proto) -> bytes:
    held, invisible_ms = _held(request), invisible_ms_of(request, 0)
    if (attempt := client.renewals.discard(held)) and not invisible_ms:
        # Node.js's push consumer ignores the retry policy, and would spend all of a message's attempts at once.
        delays_ms = retry_delays_ms(client, client.topics.group_settings(held.group))
        invisible_ms = delays_ms[min(attempt, len(delays_ms)) - 1]
    handle = await client.topics.pops.change_invisibility(*held, invisible_ms)
    response = CLASSES["ChangeInvisibleDurationResponse"](status=OK, receipt_handle=str(handle))
    encoded: bytes = response.SerializeToString()
    return encoded


async def _dead_letter(client: Client, request: Proto) -> bytes:
    client.renewals.discard(held := _held(request))
    await client.topics.pops.dead_letter(*held)
    return OK_RESPONSE


def _held(request: Proto) -> Held:
    return Held(group_name(request.group), topic_name(request.topic), ReceiptHandle.parse(request.receipt_handle))


METHODS: Final = {
    "AckMessage": Method(CLASSES["AckMessageRequest"], _ack, _ACK_BYTES_MAX),
    "ChangeInvisibleDuration": Method(CLASSES["ChangeInvisibleDurationRequest"], awaiting(_change_invisibility)),
    "ForwardMessageToDeadLetterQueue": Method(
        CLASSES["ForwardMessageToDeadLetterQueueRequest"], awaiting(_dead_letter)
    ),
}
