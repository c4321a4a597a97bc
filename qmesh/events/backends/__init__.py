"""Finds the back end for a URL's scheme, among the plugins that are built in, passed in or installed."""

from collections.abc import Iterable

from qmesh.discovery import Plugins, load_failures
from qmesh.events.errors import EventBusError
from qmesh.plugin.bus import BackendFactory, IBackendFactory

_ROCKETMQ = "qmesh.events.backends.rocketmq.backend:RocketMQBackend"
_REDIS = "qmesh.events.backends.redis:open_backend"
BUILT_IN = (
    *(BackendFactory(scheme, _ROCKETMQ) for scheme in ("vm", "rocketmq", "rocketmqs")),
    *(BackendFactory(scheme, _REDIS) for scheme in ("redis", "rediss")),
)


def factory_for(url: str, passed: Iterable[object]) -> IBackendFactory:
    plugins = Plugins([*BUILT_IN, *passed])
    scheme, separator, _ = str(url).partition("://")
    if separator and (factory := plugins.get(IBackendFactory, scheme)):
        return factory
    schemes = ", ".join(f"{name}://" for name in plugins.all(IBackendFactory))
    cure = f"for another scheme, install its plugin{load_failures(IBackendFactory)}"
    raise EventBusError(f"the URL of a bus starts with one of {schemes}: {cure}")
