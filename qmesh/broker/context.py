"""What every part of one broker shares."""

import attrs

from qmesh.broker.cache import Cache
from qmesh.broker.codecs import Codecs
from qmesh.broker.resource_alarm import ResourceAlarm
from qmesh.broker.scheduler import Scheduler
from qmesh.broker.settings import BrokerSettings
from qmesh.broker.store import Store
from qmesh.broker.traffic import Traffic
from qmesh.discovery import Plugins
from qmesh.net import EventLoop

RETRY_MS = 100
"""How soon to try again a move that waits for room on the disk."""
READ_RETRY_MS = 10_000
"""How soon to try again a read that failed."""
ENQUEUES_PER_TURN = 4096
"""After how many `Traffic.enqueued` the moving of dead letters or delayed messages gives other work a turn."""


@attrs.frozen
class Context:
    loop: EventLoop
    settings: BrokerSettings
    store: Store
    scheduler: Scheduler
    cache: Cache
    codecs: Codecs
    alarm: ResourceAlarm
    traffic: Traffic
    plugins: Plugins
