"""Exchanges and bindings, as data."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import attrs

from qmesh.broker.errors import PreconditionFailedError, UnknownExchangeTypeError
from qmesh.broker.queues.queue import Queue
from qmesh.broker.routing.matchers import MATCHERS
from qmesh.broker.values import pack_table

DELAYED = "x-delayed-message"


@attrs.frozen(kw_only=True)
class ExchangeDefinition:
    name: str
    type: str = "direct"
    durable: bool = True
    auto_delete: bool = False
    internal: bool = False
    table: Mapping[str, Any] = attrs.Factory(dict)
    """Its arguments as they were declared."""

    @property
    def survives_restart(self) -> bool:
        return self.durable


class Exchange:
    def __init__(self, virtual_host_name: str, definition: ExchangeDefinition) -> None:
        self.virtual_host_name = virtual_host_name
        self.name = definition.name
        self.definition = definition
        self.delays = definition.type == DELAYED
        if not self.delays and definition.type not in MATCHERS:
            known = ", ".join([*MATCHERS, DELAYED])
            raise UnknownExchangeTypeError(f"unknown exchange type {definition.type!r}: use one of {known}")
        kind = definition.table.get("x-delayed-type") if self.delays else definition.type
        if not (isinstance(kind, str) and kind in MATCHERS):
            raise PreconditionFailedError(f"invalid arg 'x-delayed-type' for {self}: expected {', '.join(MATCHERS)}")
        self.matcher = MATCHERS[kind]()
        self.alternate = definition.table.get("alternate-exchange")
        if "alternate-exchange" in definition.table and not isinstance(self.alternate, str):
            raise PreconditionFailedError(f"invalid arg 'alternate-exchange' for {self}: expected a string")
        self.bindings: dict[Binding, None] = {}
        """Those that lead from it."""

    def __str__(self) -> str:
        return f"exchange {self.name!r} in vhost {self.virtual_host_name!r}"


@attrs.frozen(cache_hash=True)
class Binding:
    source: Exchange
    destination: Queue | Exchange
    key: str
    table: Mapping[str, Any] = attrs.field(eq=False)
    packed_table: bytes = attrs.field(default=attrs.Factory(lambda self: pack_table(self.table), takes_self=True))

    @property
    def survives_restart(self) -> bool:
        return self.source.definition.survives_restart and self.destination.definition.survives_restart
