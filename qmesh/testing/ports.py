"""Keeps a broker on the free ports that it was given at its first start."""

import re
from typing import Any

import attrs

from qmesh.service import BrokerInstance, BrokerOptions

FRONTS = ("amqp", "rocketmq", "nameserver", "http")

_PORT = re.compile(r"(?<![^:])\d+(?=$|[?/]|:interface)")


def with_bound_ports(instance: BrokerInstance) -> BrokerOptions:
    """Its options, with each port 0 replaced and all else about each listener as it was written."""
    options = instance.options
    changes: dict[str, Any] = {}
    for front in FRONTS:
        listeners = getattr(options, front)
        bound = dict.fromkeys(str(address.port) for address in instance.addresses(front) if address.port)
        written = {port for listener in listeners for port in _PORT.findall(listener)}
        free = [port for port in bound if port not in written]
        changes[front] = [_fill_in(listener, free) for listener in listeners]
    renamed = dict(zip(options.amqp, changes["amqp"], strict=True))
    exclusions = (item.partition("@") for item in options.exclude)
    changes["exclude"] = [version + at + renamed.get(listener, "") for version, at, listener in exclusions]
    return attrs.evolve(options, **changes)


def _fill_in(listener: str, free_ports: list[str]) -> str:
    return _PORT.sub(lambda port: free_ports.pop(0) if port[0] == "0" else port[0], listener, count=1)
