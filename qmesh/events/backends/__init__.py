"""The back ends, chosen by a URL's scheme and imported on first use."""

import functools
from collections.abc import Callable

from qmesh.events.errors import EventBusError
from qmesh.events.interfaces import IBackend


def backend_for(url: str) -> Callable[[str], IBackend]:
    """What opens the back end at `url`, given the name of a bus."""
    scheme, separator, _ = str(url).partition("://")
    if not separator or scheme not in _OPENERS:
        raise EventBusError("the URL of a bus starts with vm://, rocketmq://, rocketmqs://, redis:// or rediss://")
    return functools.partial(_OPENERS[scheme], url)


def _open_rocketmq(url: str, bus: str) -> IBackend:
    from qmesh.events.backends.rocketmq.backend import RocketMQBackend

    return RocketMQBackend(url, bus)


def _open_redis(url: str, bus: str) -> IBackend:
    try:
        from qmesh.events.backends.redis.backend import RedisBackend
    except ModuleNotFoundError as error:
        raise EventBusError("a bus on Redis needs qmesh's redis extra: pip install redis") from error
    return RedisBackend(url, bus)


_OPENERS = {
    "vm": _open_rocketmq,
    "rocketmq": _open_rocketmq,
    "rocketmqs": _open_rocketmq,
    "redis": _open_redis,
    "rediss": _open_redis,
}
