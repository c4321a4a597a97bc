"""A client's life: its settings, its heartbeats and its goodbye."""

from typing import Any, Final

from qmesh.broker import BrokerError
from qmesh.broker.groups.receipts import INVISIBLE_MS_MAX
from qmesh.broker.groups.settings import GroupSettings
from qmesh.protocols.grpc.server.client import Client, subscription_of
from qmesh.protocols.grpc.server.errors import OK
from qmesh.protocols.grpc.server.methods import OK_RESPONSE, Method, group_name, topic_name
from qmesh.protocols.grpc.server.sending import body_bytes_max
from qmesh.protocols.grpc.server.transport import Call
from qmesh.protocols.grpc.wire.codes import ClientType, Code, Refusal
from qmesh.protocols.grpc.wire.schema import CLASSES, Proto, from_ms

TOPICS_MAX: Final = 2048
"""Of one client."""

_SETTINGS_BYTES_MAX: Final = 256 * 1024
_RECEIVE_COUNT: Final = 32
_POLL_MS: Final = 20_000
_BACKOFF_STEPS: Final = 64
_SEND_BACKOFF: Final = {
    "max_attempts": 3,
    "exponential_backoff": {"initial": from_ms(10), "max": from_ms(1000), "multiplier": 2},
}


def _telemetry(client: Client, call: Call, command: Proto) -> None:
    """Answers the client's settings with the broker's. Its other commands answer questions that qmesh never asks."""
    if not command.HasField("settings"):
        return
    settings = command.settings
    if max(len(settings.publishing.topics), len(settings.subscription.subscriptions)) > TOPICS_MAX:
        raise Refusal(Code.BAD_REQUEST, f"a client may use {TOPICS_MAX} topics: spread them over more clients")
    if settings.client_type == ClientType.PRODUCER:
        answer = _producer_settings(client, settings.publishing)
    elif settings.client_type in (ClientType.PUSH_CONSUMER, ClientType.SIMPLE_CONSUMER):
        try:
            answer = _consumer_settings(client, settings.subscription)
        except BrokerError as error:  # Most SDKs report only that no settings came.
            line = "Refused the gRPC consumer of {user!r} at {peer}: {reason!r}"
            client.user.warn(line, user=client.user.name, peer=client.address, reason=str(error))
            raise
    else:
        raise Refusal(Code.UNRECOGNIZED_CLIENT_TYPE, "qmesh serves producers, push consumers and simple consumers")
    answer |= {"client_type": settings.client_type, "metric": {"on": False}}
    call.write(CLASSES["TelemetryCommand"](status=OK, settings=answer).SerializeToString())


def _producer_settings(client: Client, publishing: Proto) -> dict[str, Any]:
    for topic in publishing.topics:
        client.offer_to_check(topic_name(topic))
    limits = {"max_body_size": body_bytes_max(client.session.broker), "validate_message_type": True}
    return {"publishing": limits, "backoff_policy": _SEND_BACKOFF}


def _consumer_settings(client: Client, subscription: Proto) -> dict[str, Any]:
    group = group_name(subscription.group)
    client.join(
        group, {topic_name(each.topic): subscription_of(each.expression) for each in subscription.subscriptions}
    )
    return {
        "subscription": {
            "group": subscription.group,
            # The broker keeps each message group's order. A client that kept it too would take one message at a time.
            "fifo": False,
            "receive_batch_size": _RECEIVE_COUNT,
            "long_polling_timeout": from_ms(_POLL_MS),
        },
        "backoff_policy": _retry_policy(client, client.topics.group_settings(group)),
    }


def _retry_policy(client: Client, group: GroupSettings) -> dict[str, Any]:
    """As a list of delays, since Python's SDK knows no other form."""
    delays = list(map(from_ms, retry_delays_ms(client, group)))
    return {"max_attempts": min(max(group.retries_max + 1, 1), 2**31 - 1), "customized_backoff": {"next": delays}}


def retry_delays_ms(client: Client, group: GroupSettings) -> list[int]:
    """The wait before each retry. The last one repeats."""
    if policy := group.group_retry_policy.chosen:
        delays_ms = [policy.delay_ms(count) for count in range(min(max(group.retry_max_times, 1), _BACKOFF_STEPS))]
    else:
        delays_ms = [int(1000 * seconds) for seconds in client.session.broker.settings.delay_levels]
    return [min(each, INVISIBLE_MS_MAX) for each in delays_ms]


def _heartbeat(client: Client, call: Call, request: Proto) -> None:
    client.is_producer = request.client_type == ClientType.PRODUCER
    client.renew_memberships()
    call.end(OK_RESPONSE)


def _terminate(client: Client, call: Call, request: Proto) -> None:
    client.leave()
    call.end(OK_RESPONSE)


METHODS: Final = {
    "Telemetry": Method(CLASSES["TelemetryCommand"], _telemetry, _SETTINGS_BYTES_MAX, is_client_stream=True),
    "Heartbeat": Method(CLASSES["HeartbeatRequest"], _heartbeat),
    "NotifyClientTermination": Method(CLASSES["NotifyClientTerminationRequest"], _terminate),
}
