"""Producers and consumers for vm://, qmesh and Apache RocketMQ. See docs/client.md."""

from qmesh.client.errors import (
    BacklogFullError,
    BrokerError,
    ClientError,
    ClientStateError,
    ConfigurationError,
    InvalidMessageError,
    NoRouteCause,
    NoRouteError,
    RequestTimeoutError,
    UnreachableError,
)
from qmesh.client.lifecycle import State
from qmesh.client.rocketmq.admin import Admin
from qmesh.client.rocketmq.consumer import CallbackConsumer
from qmesh.client.rocketmq.filters import Sql
from qmesh.client.rocketmq.message import Message, ReceivedMessage, SendResult, SendStatus
from qmesh.client.rocketmq.producer import Producer
from qmesh.client.rocketmq.pull import PullConsumer
from qmesh.client.rocketmq.push import PushConsumer
from qmesh.client.rocketmq.retries import Reject, Retry
from qmesh.client.rocketmq.transactions import Verdict
from qmesh.protocols.rocketmq.wire.bodies import MessageQueue
from qmesh.protocols.rocketmq.wire.names import dead_letter_topic, retry_topic

__all__ = [
    "Admin",
    "BacklogFullError",
    "BrokerError",
    "CallbackConsumer",
    "ClientError",
    "ClientStateError",
    "ConfigurationError",
    "InvalidMessageError",
    "Message",
    "MessageQueue",
    "NoRouteCause",
    "NoRouteError",
    "Producer",
    "PullConsumer",
    "PushConsumer",
    "ReceivedMessage",
    "Reject",
    "RequestTimeoutError",
    "Retry",
    "SendResult",
    "SendStatus",
    "Sql",
    "State",
    "UnreachableError",
    "Verdict",
    "dead_letter_topic",
    "retry_topic",
]
