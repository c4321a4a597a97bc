"""Listener plugins: the protocols that a broker serves."""

from collections.abc import Callable, Sequence
from typing import Any

import attrs
from twisted.plugin import IPlugin
from zope.interface import Attribute, Interface, implementer

from qmesh.plugin.settings import BROKER_ROLES, Role, Setting


class IListener(Interface):
    """A plugin: a protocol, served at the addresses in the setting of its name. With no address it is off."""

    name: str = Attribute("Also the setting that holds its addresses: `lines` makes `--lines PORT`.")
    make_service: str | Callable[[Any], Any] = Attribute(
        """A function, or its `"MODULE:NAME"`, that takes a `ListenerContext` and calls its `listen`.

        It runs on the thread that starts the broker, and may block or raise `StartupError`. It returns None, or an
        `IService`, which is started on the broker's loop once all listeners are bound. That is stopped there too,
        while the ports are still open, and the broker waits for a Deferred that `stopService` returns.
        """
    )
    help: str = Attribute("One sentence for `--help`.")
    settings: Sequence[Setting] = Attribute("Its other settings. Begin their names with the listener's.")
    check: Callable[[Any], None] = Attribute("Takes the `BrokerOptions`, and raises `OptionError` if they conflict.")
    roles: tuple[Role, ...] = Attribute("The servers that offer it. With `NAME_SERVER`, it runs without a broker too.")
    default_port: str | None = Attribute("Where a server opens it unasked. It counts only for the built-in listeners.")
    in_process: bool = Attribute("Whether a vm broker serves it at `vm://NAME/LISTENER`. Also only for built-in ones.")
    connections_max: int | None = Attribute("A limit of its own, or None to share the setting `connections_max`.")


@implementer(IPlugin, IListener)
@attrs.frozen(slots=False)
class Listener:
    """Declares an `IListener`."""

    name: str
    make_service: str | Callable[[Any], Any]
    help: str = attrs.field(repr=False)
    settings: Sequence[Setting] = attrs.field(default=(), converter=tuple[Setting, ...], repr=False)
    check: Callable[[Any], None] = attrs.field(default=lambda options: None, kw_only=True, repr=False)
    roles: tuple[Role, ...] = attrs.field(default=BROKER_ROLES, kw_only=True, repr=False)
    default_port: str | None = attrs.field(default=None, kw_only=True, repr=False)
    in_process: bool = attrs.field(default=False, kw_only=True, repr=False)
    connections_max: int | None = attrs.field(default=None, kw_only=True, repr=False)
