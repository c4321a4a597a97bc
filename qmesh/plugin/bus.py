"""Event bus back end plugins: each serves the buses whose URLs have one scheme."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import attrs
from twisted.plugin import IPlugin
from zope.interface import Attribute, Interface, implementer

from qmesh.discovery import load

if TYPE_CHECKING:
    from qmesh.events.interfaces import IBackend


class IBackendFactory(Interface):
    """A plugin: opens the back end of an event bus."""

    name: str = Attribute('The scheme of its URLs, without "://".')

    def open(url: str, bus: str) -> "IBackend":
        """Connect the bus named `bus`. Called on its first use, and again after `close` and in a forked child."""


@implementer(IPlugin, IBackendFactory)
@attrs.frozen(slots=False)
class BackendFactory:
    """Declares an `IBackendFactory`. `backend` is a function like `open`, or the `"MODULE:NAME"` of one."""

    name: str
    backend: str | Callable[[str, str], "IBackend"]

    def open(self, url: str, bus: str) -> "IBackend":
        backend: IBackend = load(self.name, self.backend)(url, bus)
        return backend
