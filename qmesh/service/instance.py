"""One broker, put together from its options."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from twisted.logger import Logger

from qmesh.broker import Broker, BrokerError, FileDisk, IDisk, MemoryDisk, StoreError, Users
from qmesh.broker.store import Workers
from qmesh.discovery import Plugins
from qmesh.net import Address, EventLoopGroup, ThreadEventLoop
from qmesh.protocols.amqp.negotiation import negotiate
from qmesh.protocols.formats import FORMATS
from qmesh.service import addresses, rocketmq
from qmesh.service.amqp import SERVERS, AmqpServers
from qmesh.service.errors import StartupError
from qmesh.service.lifecycle import BlockingService
from qmesh.service.listeners import Listeners
from qmesh.service.options import BrokerOptions
from qmesh.service.values import MEMORY

FRONTS = ("amqp", "rocketmq", "nameserver")
GOODBYE_SECONDS = 5.0

_log = Logger("qmesh")


class BrokerInstance(BlockingService):
    """A broker on threads of its own, with the listeners that its options name. An `IService` and a context manager.

    With `nameserver` as its only listener it is just a name server, and has no data. It never touches Twisted's global
    reactor, except to fire the Deferred of `stopService`.

    `clock` gives the time of day in seconds, for delays and expiry. `disk` stands in for `options.data`. `vm` is a
    name under which every protocol is also served inside this process. `on_failure` is called, on the broker's thread,
    if the disk fails.
    """

    core: Broker
    """Once started. Call it only on `core.loop`."""

    def __init__(
        self,
        options: BrokerOptions | None = None,
        *,
        clock: Callable[[], float] | None = None,
        disk: IDisk | None = None,
        vm: str | None = None,
        on_failure: Callable[[Exception], None] = lambda error: None,
    ) -> None:
        super().__init__()
        self.options = options or BrokerOptions()
        self.data_folder: str | None = None
        """The absolute path, once started with one."""
        self._clock = clock
        self._disk = disk
        self._on_failure = on_failure
        self._wanted = {
            front: [*getattr(self.options, front), *([f"vm://{vm}/{front}"] * bool(vm))] for front in FRONTS
        }
        self._wanted["http"] = list(self.options.http)
        self._has_core = [front for front, wanted in self._wanted.items() if wanted] != ["nameserver"]

    @property
    def amqp_url(self) -> str:
        """It logs in as guest for as long as that works, and then names no user."""
        return addresses.amqp_url(self._first("amqp"), self.core.users.guest.is_current)

    @property
    def rocketmq_url(self) -> str:
        """The name server's URL, which is what qmesh's RocketMQ clients take."""
        return addresses.rocketmq_url(self._first("nameserver"))

    @property
    def nameserver_address(self) -> str:
        """`HOST:PORT`, as other RocketMQ clients and `register` take it."""
        return addresses.from_here(self._first("nameserver")).authority

    @property
    def http_url(self) -> str:
        """Of the console, with the management API under `/api`."""
        return addresses.http_url(self._first("http"))

    def addresses(self, front: str) -> list[Address]:
        """Where `amqp`, `rocketmq`, `nameserver` or `http` is bound."""
        if not self.running:
            raise StartupError("the broker is not running, so it has no addresses yet: start it first")
        return self._listeners.addresses(front)

    def describe(self) -> list[tuple[str, str]]:
        """What someone who has just started it wants to know, as labels and values."""
        lines = []
        forms: list[tuple[str, str, Callable[[], str]]] = [
            ("amqp", "AMQP", lambda: self.amqp_url),
            ("nameserver", "Name server", lambda: self.rocketmq_url),
            ("rocketmq", "RocketMQ", lambda: f"broker {self.options.name} of {self.options.cluster}"),
            ("http", "Console", lambda: self.http_url),
        ]
        for front, label, form in forms:
            if bound := self.addresses(front):
                places = ", ".join(address.authority if address.port else str(address) for address in bound)
                lines.append((label, f"{form()}  (on {places})"))
        if self._has_core:
            lines.append(("Data", self.data_folder or "in memory, and lost when the broker stops"))
        return lines

    def _first(self, front: str) -> Address:
        if not (bound := self.addresses(front)):
            raise StartupError(f"this broker has no {front} listener: add {front}=0 to its options for a free port")
        return bound[0]

    def _open(self) -> Callable[[], object]:
        """What starts first stops last, and a start that fails undoes itself in the same order."""
        with ExitStack() as self._stack:
            workers = self._stack.enter_context(EventLoopGroup(self.options.workers, "qmesh"))
            self._loop = workers.loops[0]
            options, wanted = self.options, self._wanted
            listeners = self._listeners = Listeners(self._loop, workers, options)
            users = self._open_users()
            for front in wanted:
                listeners.check(front, wanted[front], users.has_administrator)

            self._farewells = ExitStack()
            self._stack.callback(self._listeners.close_connections, GOODBYE_SECONDS)
            self._stack.enter_context(self._farewells)
            self._stack.callback(self._listeners.close)
            if self._wanted["amqp"]:
                self._serve_amqp()
            topics = None
            if wanted["rocketmq"]:
                topics = rocketmq.serve_rocketmq(self.core, options, listeners, wanted["rocketmq"])
            if wanted["nameserver"]:
                stop = rocketmq.serve_names(self._loop, users, options, listeners, wanted["nameserver"], topics)
                self._farewells.callback(stop)
            if wanted["http"]:
                from qmesh.service.http import serve_http

                serve_http(self.core, options, listeners)
            if topics is not None and options.register:
                self._stack.callback(rocketmq.register(self.core, options, listeners, topics))
            return self._stack.pop_all().close

    def _open_users(self) -> Users:
        """They are the core's, if there is one."""
        hashing_thread = ThreadEventLoop("qmesh-hash", kind="tasks", blocked_warning=None)
        self._stack.callback(hashing_thread.shutdown)
        if not self._has_core:
            return Users(self._loop, hashing_thread, self.options.first_users(), self.options.allow_anonymous)
        self._open_core(hashing_thread)
        if self.core.users.ignored_first:
            _log.info("The data folder has users, so those in the settings don't count: `qmesh user` changes them")
        return self.core.users

    def _open_core(self, hashing_thread: ThreadEventLoop) -> None:
        disk = self._disk
        if disk is None and self.options.data != MEMORY:
            self.data_folder = os.path.abspath(self.options.data)
            disk = FileDisk(self.data_folder)
        try:
            settings = self.options.core_settings()
            self.core = Broker(
                self._loop,
                disk or MemoryDisk(),
                Plugins(FORMATS),
                settings,
                self._clock or time.time,
                self._store_workers(),
                hashing_thread,
                monotonic_clock=self._clock,  # A test that moves its own clock means timeouts to run out too.
            )
        except (StoreError, BrokerError) as error:
            raise StartupError(str(error)) from error
        except OSError as error:
            raise StartupError(
                f"data: cannot use {error.filename or self.data_folder}: {error.strerror}: "
                "give a folder that this user may write to"
            ) from error
        self.core.on_failure = self._on_failure
        self._stack.callback(self.core.shutdown)

    def _store_workers(self) -> Workers | None:
        """Where the store does its work, if not where the core would choose."""
        return None

    def _serve_amqp(self) -> None:
        servers = AmqpServers(self.core)
        for listener in self._wanted["amqp"]:
            offered = [version for version in self.options.amqp_versions(listener) if version in SERVERS]
            self._listeners.bind("amqp", [listener], partial(negotiate, offered, servers.server_for))
