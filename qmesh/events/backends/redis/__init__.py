"""The bus on Redis 7: a stream per event type, and on it a consumer group per handler.

    qmesh:{BUS}:events:TYPE             what was published
    qmesh:{BUS}:retries:TYPE@HANDLER    retries and replays, which only that handler reads
    qmesh:{BUS}:later:…                 a sorted set for each of those streams, of the entries that are not yet due
    qmesh:{BUS}:dead                    dead letters
    qmesh:{BUS}:counts:…                how often a worker died while it ran an event
    qmesh:{BUS}:last-id                 the id of the latest event with a key
    qmesh:{BUS}:locks:HANDLER           the worker that runs an ordered handler

An entry has the field `event`, and `failures` if there were any.
"""

from qmesh.events.errors import EventBusError
from qmesh.events.interfaces import IBackend


def open_backend(url: str, bus: str) -> IBackend:
    try:
        from qmesh.events.backends.redis.backend import RedisBackend
    except ModuleNotFoundError as error:
        raise EventBusError("a bus on Redis needs qmesh's redis extra: pip install redis") from error
    return RedisBackend(url, bus)
