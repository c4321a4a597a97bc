"""HTTP routes plugins: paths that the HTTP listener serves, behind its login and its limits."""

from collections.abc import Callable, Iterable
from typing import Any

import attrs
from twisted.plugin import IPlugin
from zope.interface import Attribute, Interface, implementer

_Source = str | Iterable[Any] | Callable[[], Iterable[Any]]


class IHttpRoutes(Interface):
    """A plugin: routes for the HTTP listener. They are loaded, off the broker's loop, for the first request."""

    name: str = Attribute("Used in errors.")
    routes: _Source = Attribute(
        '`Routes`, or a function that makes them for each server, or the `"MODULE:NAME"` of one.'
    )


@implementer(IPlugin, IHttpRoutes)
@attrs.frozen(slots=False)
class HttpRoutes:
    """Declares an `IHttpRoutes`."""

    name: str
    routes: _Source
