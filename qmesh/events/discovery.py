"""Finding the providers of `IEventHandler` in a package."""

import importlib
import inspect
import pkgutil
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from qmesh.events.interfaces import IEventHandler


def find_handlers(package: str | ModuleType) -> list[Any]:
    """The handler objects in a package or module, and the handler classes defined there that have no such object.

    A module that cannot be imported raises, since a worker that quietly lacks a handler looks healthy.
    """
    objects: dict[int, Any] = {}
    classes: dict[type, None] = {}
    for module in _modules(importlib.import_module(package) if isinstance(package, str) else package):
        for member in list(vars(module).values()):
            # Judged by type(), because asking a proxy such as flask.request anything at all raises.
            kind = type(member)
            if not issubclass(kind, type):
                if IEventHandler.implementedBy(kind):
                    objects[id(member)] = member
            elif IEventHandler.providedBy(member):
                objects[id(member)] = member
            elif member.__module__ == module.__name__ and _is_concrete_handler(member):
                classes[member] = None
    built = {type(member) for member in objects.values()}
    return [*objects.values(), *(member for member in classes if member not in built)]


def _is_concrete_handler(candidate: type) -> bool:
    if not IEventHandler.implementedBy(candidate) or inspect.isabstract(candidate):
        return False
    is_base = candidate.__subclasses__() and not getattr(candidate, "event_types", None)
    return not is_base


def _modules(module: ModuleType) -> Iterator[ModuleType]:
    yield module
    for child in pkgutil.iter_modules(getattr(module, "__path__", [])):
        if child.name != "__main__":
            yield from _modules(importlib.import_module(f"{module.__name__}.{child.name}"))
