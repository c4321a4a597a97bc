"""A broker that has a process to itself."""

import os
from contextlib import suppress
from typing import Any

from twisted.application.service import Service
from twisted.internet.defer import Deferred
from twisted.internet.error import ReactorNotRunning
from twisted.logger import Logger

from qmesh import __version__
from qmesh.service.errors import StartupError
from qmesh.service.instance import BrokerInstance
from qmesh.service.options import BrokerOptions, Role

_log = Logger("qmesh")


class CannotServe(SystemExit, Exception):
    """Python exits with its one line and status 1. Being an `Exception`, it has twistd remove the pid file first."""


class Server(Service):
    """Says where it serves, and ends the process when it cannot serve."""

    def __init__(self, options: BrokerOptions, role: Role) -> None:
        self._role = role
        self._instance = BrokerInstance(options, on_failure=self._stop_process)

    def startService(self) -> None:
        try:
            self._instance.start()
        except StartupError as error:
            raise CannotServe(f"qmesh: {error}") from None
        self.running = True
        for label, place in self._instance.describe():
            _log.info("{label:<12} {place}", label=label, place=place)
        _log.info("{role} {version} is ready", role=self._role.value, version=__version__)

    def stopService(self) -> Deferred[None]:
        self.running = False
        _log.info("Stopping")
        return self._instance.stopService().addCallback(lambda _: _log.info("Stopped"))

    def run(self, reactor: Any) -> None:
        """Serve until a signal stops the reactor, where no twistd does this for us."""
        self.startService()
        reactor.addSystemEventTrigger("before", "shutdown", self.stopService)
        reactor.run()

    def _stop_process(self, failure: Exception) -> None:
        """After a failed write only recovery knows what is on disk, so leave it to the supervisor to start us again."""
        reactor: Any
        from twisted.internet import reactor

        def stop() -> None:
            # A reactor swallows SystemExit, and twistd has no other way to set the status.
            reactor.addSystemEventTrigger("after", "shutdown", os._exit, 1)
            with suppress(ReactorNotRunning):  # It was the final sync that failed.
                reactor.stop()

        reactor.callFromThread(stop)
