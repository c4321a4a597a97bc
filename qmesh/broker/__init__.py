"""The broker's core. It knows no protocol, and runs on one loop with no locks. See docs/architecture.md."""

from qmesh.broker.broker import Broker
from qmesh.broker.codecs import Amendment, Codecs, IAmendingCodec, ICodec, IKeyedCodec, NeutralMessage
from qmesh.broker.errors import (
    AccessRefusedError,
    BlockedError,
    BrokerError,
    LimitError,
    NotFoundError,
    PreconditionFailedError,
    ResourceLockedError,
    UnconvertibleError,
    UnknownExchangeTypeError,
)
from qmesh.broker.message import NO_TTL, Format, Message
from qmesh.broker.queues.backlog import Delivery
from qmesh.broker.queues.browser import Browser
from qmesh.broker.queues.queue import Queue, reject, requeue, settle
from qmesh.broker.queues.subscriptions import Declined, IConsumer, Subscription
from qmesh.broker.routing.exchange import Binding, Exchange, ExchangeDefinition
from qmesh.broker.scheduler import Alarm
from qmesh.broker.settings import BrokerSettings
from qmesh.broker.store import Entry, FileDisk, IDisk, MemoryDisk, StoreError
from qmesh.broker.topics.half_messages import HalfMessage
from qmesh.broker.topics.partition import Partition
from qmesh.broker.topics.topic import Topic, TopicSettings
from qmesh.broker.transaction import Allowance, Uncommitted
from qmesh.broker.users import User
from qmesh.broker.virtual_host import Outcome, VirtualHost

__all__ = [
    "NO_TTL",
    "AccessRefusedError",
    "Alarm",
    "Allowance",
    "Amendment",
    "Binding",
    "BlockedError",
    "Broker",
    "BrokerError",
    "BrokerSettings",
    "Browser",
    "Codecs",
    "Declined",
    "Delivery",
    "Entry",
    "Exchange",
    "ExchangeDefinition",
    "FileDisk",
    "Format",
    "HalfMessage",
    "IAmendingCodec",
    "ICodec",
    "IConsumer",
    "IDisk",
    "IKeyedCodec",
    "LimitError",
    "MemoryDisk",
    "Message",
    "NeutralMessage",
    "NotFoundError",
    "Outcome",
    "Partition",
    "PreconditionFailedError",
    "Queue",
    "ResourceLockedError",
    "StoreError",
    "Subscription",
    "Topic",
    "TopicSettings",
    "Uncommitted",
    "UnconvertibleError",
    "UnknownExchangeTypeError",
    "User",
    "VirtualHost",
    "reject",
    "requeue",
    "settle",
]
