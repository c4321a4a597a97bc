"""The one broker that all tests in a process share. The pytest plugin imports this, so it imports nothing itself."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from qmesh.testing import TemporaryBroker

project_settings: dict[str, Any] = {}
"""What `qmesh_settings` says in pytest's configuration."""
started: TemporaryBroker | None = None
_started_with: dict[str, Any] = {}


def shared_broker(**settings: Any) -> TemporaryBroker:
    """The broker behind the `qmesh_shared_broker` fixture, for a settings module that needs its URLs.

    The first call starts it, with these settings. It runs until the process ends, so that it outlasts the clients that
    close at exit.
    """
    from qmesh.plugin import OptionError
    from qmesh.testing import TemporaryBroker

    global started
    if started is None:
        started = TemporaryBroker(**project_settings | settings).start()
        _started_with.update(project_settings | settings)
    elif late := [name for name, value in settings.items() if _started_with.get(name) != value]:
        raise OptionError(
            f"{late[0]}: the shared broker has already started without this: "
            "give it to the first call, or put it under qmesh_settings in pytest's configuration"
        )
    return started
