"""What `twistd qmesh-worker` runs."""

import importlib
import math
import os
import re
import sys

from twisted.application.service import IService, Service
from twisted.internet.defer import Deferred
from twisted.logger import Logger
from twisted.python import usage

from qmesh.events.bus import EventBus
from qmesh.events.errors import EventBusError

log = Logger(namespace="qmesh.events")


class Options(usage.Options):
    synopsis = "[options] MODULE:BUS"
    longdesc = "Run the handlers of the EventBus called BUS in MODULE, which may be in the current folder."
    optParameters = (("grace", None, None, "Seconds to wait for running handlers on shutdown.", float),)

    def parseArgs(self, target: str | None = None) -> None:
        if target is None or not re.fullmatch(r"\w+(\.\w+)*:\w+", target):
            raise usage.UsageError("name the bus as MODULE:BUS, such as app:bus")
        self["target"] = target

    def postOptions(self) -> None:
        if self["grace"] is not None and not 0 <= self["grace"] < math.inf:
            raise usage.UsageError("--grace takes seconds, from 0 up")


class WorkerService(Service):
    """A bus that reports to the server's log."""

    def __init__(self, bus: EventBus) -> None:
        self._bus = bus

    def startService(self) -> None:
        try:
            self._bus.startService()
        except EventBusError as error:
            raise SystemExit(f"qmesh-worker: {error}") from None
        self.running = True
        for name, types in self._bus.handlers.items():
            log.info("{name} handles {types}", name=name, types=", ".join(types))
        log.info("Worker ready on bus {name}", name=self._bus.name)

    def stopService(self) -> Deferred[None]:
        self.running = False
        log.info("Waiting up to {grace:g} s for running handlers", grace=self._bus.grace)
        return self._bus.stopService()


def makeService(options: Options) -> IService:
    bus = _load_bus(options["target"])
    if options["grace"] is not None:
        bus.grace = options["grace"]
    return WorkerService(bus)


def _load_bus(target: str) -> EventBus:
    module_name, _, name = target.partition(":")
    if module_name.endswith(".py"):
        raise SystemExit(f"qmesh-worker: {module_name} is a file: name its module, with no .py, as in app:bus")
    sys.path.insert(0, os.getcwd())
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise  # A fault inside the module, which deserves its traceback.
        raise SystemExit(f"qmesh-worker: no module {module_name!r} in {os.getcwd()} or on the Python path") from None
    bus = getattr(module, name, None)
    if not isinstance(bus, EventBus):
        buses = [f"{module_name}:{key}" for key, value in vars(module).items() if issubclass(type(value), EventBus)]
        raise SystemExit(f"qmesh-worker: {target} is not an EventBus: try {' or '.join(buses) or 'another module'}")
    if not bus.handlers and not bus.relays:
        raise SystemExit(f"qmesh-worker: {target} has no handlers: have {module_name} import or scan their modules")
    return bus
