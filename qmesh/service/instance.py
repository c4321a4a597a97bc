"""One broker, put together from its options."""

from __future__ import annotations

import os
import pkgutil
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

from qmesh.broker import Broker, FileDisk, Format, ICodec, IDisk, MemoryDisk, StoreError
from qmesh.net import Address, Channel, EventLoopGroup
from qmesh.protocols.amqp.negotiation import negotiate
from qmesh.service import addresses
from qmesh.service.amqp import SERVERS, AmqpServers
from qmesh.service.errors import StartupError
from qmesh.service.lifecycle import BlockingService
from qmesh.service.listeners import Listeners
from qmesh.service.options import BrokerOptions
from qmesh.service.values import MEMORY

if TYPE_CHECKING:
    from qmesh.nameserver import TopicSource

FRONTS = ("amqp", "rocketmq", "nameserver")
GOODBYE_SECONDS = 5.0

_CODECS = {
    Format.AMQP_0_9_1: "qmesh.protocols.amqp09.server.codec:AmqpCodec",
    Format.AMQP_0_10: "qmesh.protocols.amqp010.server.codec:Amqp010Codec",
    Format.AMQP_1_0: "qmesh.protocols.amqp10.server.codec:Amqp10Codec",
    Format.ROCKETMQ: "qmesh.protocols.rocketmq.server.codec:RocketMQCodec",
}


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
        self._clock = clock or time.time
        self._disk = disk
        self._on_failure = on_failure
        self._wanted = {
            front: [*getattr(self.options, front), *([f"vm://{vm}/{front}"] * bool(vm))] for front in FRONTS
        }
        self._has_core = bool(self._wanted["amqp"] or self._wanted["rocketmq"] or not self._wanted["nameserver"])

    @property
    def amqp_url(self) -> str:
        return addresses.amqp_url(self._first("amqp"))

    @property
    def rocketmq_url(self) -> str:
        """The name server's URL, which is what qmesh's RocketMQ clients take."""
        return addresses.rocketmq_url(self._first("nameserver"))

    @property
    def nameserver_address(self) -> str:
        """`HOST:PORT`, as other RocketMQ clients and `register` take it."""
        return addresses.from_here(self._first("nameserver")).authority

    def addresses(self, front: str) -> list[Address]:
        """Where `amqp`, `rocketmq` or `nameserver` is bound."""
        if not self.running:
            raise StartupError("the broker is not running, so it has no addresses yet: start it first")
        return self._listeners.addresses(front)

    def describe(self) -> list[tuple[str, str]]:
        """What someone who has just started it wants to know, as labels and values."""
        lines = []
        for front, label, form in [
            ("amqp", "AMQP", addresses.amqp_url),
            ("nameserver", "Name server", addresses.rocketmq_url),
            ("rocketmq", "RocketMQ", lambda _: f"broker {self.options.name} of {self.options.cluster}"),
        ]:
            if bound := self.addresses(front):
                places = ", ".join(address.authority if address.port else str(address) for address in bound)
                lines.append((label, f"{form(bound[0])}  (on {places})"))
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
            self._listeners = Listeners(self._loop, workers, self.options.allow_anonymous)
            for front, wanted in self._wanted.items():
                self._listeners.check(front, wanted)
            if self._has_core:
                self._open_core()

            self._farewells = ExitStack()
            self._stack.callback(self._listeners.close_connections, GOODBYE_SECONDS)
            self._stack.enter_context(self._farewells)
            self._stack.callback(self._listeners.close)
            if self._wanted["amqp"]:
                self._serve_amqp()
            topics = self._serve_rocketmq() if self._wanted["rocketmq"] else None
            if self._wanted["nameserver"]:
                self._serve_names(topics)
            if topics is not None and self.options.register:
                self._register(topics)
            return self._stack.pop_all().close

    def _open_core(self) -> None:
        disk = self._disk
        if disk is None and self.options.data != MEMORY:
            self.data_folder = os.path.abspath(self.options.data)
            disk = FileDisk(self.data_folder)
        try:
            self.core = Broker(self._loop, disk or MemoryDisk(), _load_codec, self.options.core_settings(), self._clock)
        except StoreError as error:
            raise StartupError(str(error)) from error
        except OSError as error:
            raise StartupError(
                f"data: cannot use {error.filename or self.data_folder}: {error.strerror}: "
                "give a folder that this user may write to"
            ) from error
        self.core.on_failure = self._on_failure
        self._stack.callback(self.core.shutdown)

    def _bind(self, front: str, initialize: Callable[[Channel], object]) -> None:
        self._listeners.bind(front, self._wanted[front], initialize)

    def _serve_amqp(self) -> None:
        servers = AmqpServers(self.core)
        for listener in self._wanted["amqp"]:
            offered = [version for version in self.options.amqp_versions(listener) if version in SERVERS]
            self._listeners.bind("amqp", [listener], partial(negotiate, offered, servers.server_for))

    def _serve_rocketmq(self) -> TopicSource:
        from qmesh.protocols.rocketmq.server.server import RocketMQServer

        wanted, advertise = [Address.parse(address) for address in self._wanted["rocketmq"]], self.options.advertise
        advertised = addresses.advertised(wanted, advertise) if advertise else None
        server = RocketMQServer(self.core, self.options.rocketmq_settings(advertised))
        self._bind("rocketmq", server.initialize)
        return server

    def _serve_names(self, topics: TopicSource | None) -> None:
        from qmesh.nameserver import NameServer

        names = NameServer(self._loop)
        if topics is not None:
            options, bound = self.options, self._listeners.addresses("rocketmq")

            def address_for(asker: Channel) -> str:
                return addresses.for_route(bound, options.advertise, asker.local_address)

            names.add_local_broker(options.cluster, options.name, topics, address_for)
        names.start()
        self._farewells.callback(names.stop)
        self._bind("nameserver", names.initialize)

    def _register(self, topics: TopicSource) -> None:
        from qmesh.nameserver import Registrar, RegistrationError

        options = self.options
        address = addresses.advertised(self._listeners.addresses("rocketmq"), options.advertise)
        try:
            registrar = Registrar(
                self._loop, options.register, cluster=options.cluster, name=options.name, address=address, source=topics
            )
        except RegistrationError as error:
            raise StartupError(f"register: {error}") from error
        registrar.start()
        self._stack.callback(lambda: registrar.stop().result())


def _load_codec(format: Format) -> ICodec:
    codec: ICodec = pkgutil.resolve_name(_CODECS[format])()
    return codec
