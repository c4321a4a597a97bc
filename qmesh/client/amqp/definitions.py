"""The exchanges, queues and bindings that a client has declared, kept for topology recovery."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs

from qmesh.client.errors import ConfigurationError

NAME_BYTES_MAX = 255


def check_names(**names: str) -> None:
    for what, name in names.items():
        try:
            fits = isinstance(name, str) and len(name.encode()) <= NAME_BYTES_MAX
        except UnicodeEncodeError:
            fits = False
        if not fits:
            raise ConfigurationError(f"{what} must be text of {NAME_BYTES_MAX} bytes at most, not {name!r:.60}")


def copied(table: Mapping[str, Any] | None) -> dict[str, Any]:
    """Copy a table, so that the caller's later changes don't affect it."""
    return dict(table or {})


@attrs.frozen
class Exchange:
    name: str
    type: str
    durable: bool
    arguments: dict[str, Any] = attrs.field(converter=copied)


@attrs.frozen
class Queue:
    name: str
    durable: bool
    exclusive: bool
    auto_delete: bool
    arguments: dict[str, Any] = attrs.field(converter=copied)


@attrs.frozen
class Binding:
    queue: str
    exchange: str
    key: str
    arguments: dict[str, Any] = attrs.field(converter=copied, hash=False)


Definition = Exchange | Queue | Binding


class Definitions:
    """What was declared and not deleted since. It iterates in an order in which it can all be declared again."""

    def __init__(self) -> None:
        self.exchanges: dict[str, Exchange] = {}
        self.queues: dict[str, Queue] = {}
        self._bindings: dict[Binding, None] = {}

    def __iter__(self) -> Iterator[Definition]:
        return iter([*self.exchanges.values(), *self.queues.values(), *self._bindings])

    def add(self, definition: Definition) -> None:
        match definition:
            case Exchange():
                self.exchanges[definition.name] = definition
            case Queue():
                self.queues[definition.name] = definition
            case Binding():
                self._bindings[definition] = None

    def forget(self, definition: Definition) -> None:
        """Remove one definition and keep its bindings, which may work even if it can't be declared again."""
        match definition:
            case Exchange():
                self.exchanges.pop(definition.name, None)
            case Queue():
                self.queues.pop(definition.name, None)
            case Binding():
                self._bindings.pop(definition, None)

    def exchange_deleted(self, name: str) -> None:
        self.exchanges.pop(name, None)
        self._drop_bindings(lambda binding: binding.exchange == name)

    def queue_deleted(self, name: str) -> None:
        self.queues.pop(name, None)
        self._drop_bindings(lambda binding: binding.queue == name)

    def _drop_bindings(self, is_gone: Callable[[Binding], bool]) -> None:
        self._bindings = {binding: None for binding in self._bindings if not is_gone(binding)}
