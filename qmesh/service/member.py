"""One member of a replica set, put together from its options."""

from __future__ import annotations

import os
import ssl
from collections.abc import Callable, Coroutine
from contextlib import ExitStack, closing
from typing import Any
from urllib.parse import urlsplit

import attrs
from twisted.internet.defer import Deferred
from twisted.logger import Logger

from qmesh import __version__, platforms
from qmesh.broker import FileDisk, IDisk, StoreError
from qmesh.broker.settings import ReloadReport
from qmesh.broker.store import Workers
from qmesh.listeners import addresses
from qmesh.net import Address, ChannelFuture, EventLoop, EventLoopGroup, NetError, ThreadEventLoop
from qmesh.plugin import StartupError
from qmesh.replication.cluster_state import Member
from qmesh.replication.etcd import EtcdCoordinator, EtcdSettings
from qmesh.replication.interfaces import IConnector, ICoordinator
from qmesh.replication.link import Links
from qmesh.replication.node import Node
from qmesh.replication.settings import ReplicationSettings
from qmesh.service.certificates import Certificates, TlsFiles
from qmesh.service.instance import unusable_folder
from qmesh.service.member_roles import BrokerHost
from qmesh.service.options import BrokerOptions
from qmesh.service.reloading import ReloadableService

_DISK_JOBS = ("mirror", "ship", "scrub")
_log = Logger("qmesh")


class ReplicaSetMember(ReloadableService):
    """A node that runs the broker while it leads, and mirrors the leader otherwise.

    It is an `IService` and a context manager, and takes the options of a `BrokerInstance` with `etcd` among them.
    `start` returns once the node has its folder and its ports, and the node then finds its place in the background.
    """

    node: Node
    """Once started. Call it only on `loop`."""
    loop: EventLoop
    host: BrokerHost

    def __init__(
        self,
        options: BrokerOptions | None = None,
        *,
        disk: IDisk | None = None,
        on_failure: Callable[[Exception], None] = lambda error: None,
        **settings: Any,
    ) -> None:
        super().__init__(attrs.evolve(options, **settings) if options else BrokerOptions(**settings))
        if not self.options.etcd:
            raise StartupError("etcd: a member of a replica set needs it: give its URLs, or use a BrokerInstance")
        self._disk = disk
        self._on_failure = on_failure

    def describe(self) -> list[tuple[str, str]]:
        """What someone who has just started it wants to know, as labels and values."""
        options = self.options
        return [
            ("Replica set", f"{options.name} of {options.cluster}, as node {options.node}  (on {options.replication})"),
            *((name, url) for name, url in self.node.member.endpoints.items()),
            ("Data", os.path.abspath(options.data)),
        ]

    def _open(self) -> Callable[[], object]:
        options = self.options
        assert options.node and options.replication and options.replication_secret
        disk = self._disk or FileDisk(options.data)
        with ExitStack() as self._stack:
            loops = self._stack.enter_context(EventLoopGroup(options.workers, "qmesh"))
            self.loop = loops.loops[0]
            workers = Workers(self.loop, *(self._thread(job) if disk.blocks else self.loop for job in _DISK_JOBS))
            links = Links(self.loop, options.replication_secret, f"{options.cluster}/{options.name}")
            certificates = self._stack.enter_context(closing(Certificates(options)))
            self.host = BrokerHost(options, loops, disk, certificates, self.reload_in_thread, self._fail)
            self.host.node = self.node = Node(
                _describe_member(options),
                self._replication_settings(),
                disk=disk,
                workers=workers,
                clock=self._clock(),
                coordinator=self._coordinator(workers),
                connector=self._connector(links),
                host=self.host,
                on_failure=self._fail,
            )
            try:
                port = links.listen(options.replication, self.node.accept)
            except NetError as error:
                raise StartupError(f"replication: {error}") from error
            self._stack.callback(lambda: ChannelFuture.all_done([port.close(), port.close_children()]).result())
            self.host.start()
            self._stack.callback(self.host.stop)
            try:
                self._run(self.node.start())
            except StoreError as error:
                raise StartupError(str(error)) from error
            except OSError as error:
                raise unusable_folder(error, options.data) from error
            self._stack.callback(lambda: self._run(self.node.stop()))
            return self._stack.pop_all().close

    def _apply_options(self, options: BrokerOptions, report: ReloadReport) -> bool:
        return self.host.reconfigure(options, report)

    def _fail(self, error: Exception) -> None:
        _log.critical("Node {node} can't go on: {error}", node=self.options.node, error=error)
        self._on_failure(error)

    def _replication_settings(self) -> ReplicationSettings:
        return self.options.build(ReplicationSettings, reserve_bytes=self.options.disk_reserve_bytes)

    def _clock(self) -> Callable[[], float]:
        return self.loop.clock.seconds

    def _connector(self, links: Links) -> IConnector:
        return links

    def _coordinator(self, workers: Workers) -> ICoordinator:
        options, settings = self.options, etcd_settings(self.options)
        if (tls := settings.tls) is not None:
            files = TlsFiles(options.etcd_certificate, options.etcd_key, options.etcd_ca)
            self.host.certificates.context("etcd", lambda _: files, renewed=lambda: _load_etcd_files(tls, options))
        coordinator = EtcdCoordinator(settings, workers, self._thread("etcd"))
        self._stack.callback(coordinator.close)
        return coordinator

    def _thread(self, job: str) -> ThreadEventLoop:
        thread = ThreadEventLoop(f"qmesh-{job}", kind="tasks", blocked_warning=None)
        self._stack.callback(thread.shutdown)
        return thread

    def _run(self, coroutine: Coroutine[Deferred[Any], Any, None]) -> None:
        over: ChannelFuture[None] = ChannelFuture()

        def start() -> None:
            Deferred.fromCoroutine(coroutine).addCallbacks(over.set_result, lambda why: over.set_exception(why.value))

        self.loop.execute(start)
        over.result()


def etcd_settings(options: BrokerOptions) -> EtcdSettings:
    prefix, tls = f"/qmesh/{options.cluster}/{options.name}/", _etcd_tls(options)
    return EtcdSettings(
        urls=options.etcd, prefix=prefix, tls=tls, user=options.etcd_user, password=options.etcd_password
    )


def _etcd_tls(options: BrokerOptions) -> ssl.SSLContext | None:
    if not any(url.startswith("https:") for url in options.etcd):
        return None
    try:
        context = platforms.client_ssl_context(options.etcd_ca)
        _load_etcd_files(context, options)
    except OSError as error:
        raise StartupError(
            f"etcd: cannot use its TLS files ({error.strerror or error}): "
            "set etcd_ca, etcd_certificate and etcd_key to PEM files with no passphrase"
        ) from error
    return context


def _load_etcd_files(context: ssl.SSLContext, options: BrokerOptions) -> None:
    if options.etcd_ca:
        context.load_verify_locations(options.etcd_ca)
    if options.etcd_certificate:
        context.load_cert_chain(options.etcd_certificate, options.etcd_key, password="")


def _describe_member(options: BrokerOptions) -> Member:
    """A wildcard address stands for the advertised host, or else for that of the replication address."""
    assert options.node and options.replication
    replication = Address.parse(options.replication)
    host = urlsplit(f"//{options.advertise or ''}").hostname or replication.host
    if addresses.is_wildcard(replication) and not options.advertise:
        raise StartupError("replication: peers can't dial a wildcard: give this machine's address, or set advertise")

    def reachable(address: Address) -> Address:
        return attrs.evolve(address, host=host if addresses.is_wildcard(address) else address.host, options={})

    endpoints = {}
    for listener in options.listeners():
        bound = [Address.parse(each) for each in getattr(options, listener.name)]
        bound = [each for each in bound if each.scheme in ("tcp", "tls")]
        if any(not each.port for each in bound):
            raise StartupError(f"{listener.name}: a member's ports must stay the same: give a number other than 0")
        if bound:
            endpoints[listener.name] = str(reachable(min(bound, key=lambda each: each.is_loopback)))
    return Member(options.node, reachable(replication).authority, endpoints, __version__)
