"""The message broker you pip install. Names load on first use, so importing this package costs nothing.

PYTEST_DONT_REWRITE: pytest would warn that it can't, when this package is imported before its plugin.
"""

from importlib import import_module

__version__ = "0.2.0"

_EXPORTS = {
    "qmesh.client": (
        "AmqpMessage",
        "ClientError",
        "Message",
        "Producer",
        "PullConsumer",
        "PushConsumer",
        "ReceivedMessage",
        "Reject",
        "Retry",
        "SendResult",
        "Sql",
        "amqp_connect",
    ),
    "qmesh.service": ("BrokerInstance", "BrokerOptions", "VmBroker"),
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'qmesh' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
