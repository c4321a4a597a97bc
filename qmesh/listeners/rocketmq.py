"""The RocketMQ listener, and its registration with name servers in other processes."""

from __future__ import annotations

from typing import TYPE_CHECKING

from twisted.application.service import Service
from twisted.internet.defer import Deferred

from qmesh.listeners import addresses
from qmesh.net import Address, NetError
from qmesh.plugin import ListenerContext, StartupError
from qmesh.protocols.rocketmq.server.server import RocketMQServer
from qmesh.protocols.rocketmq.wire.signing import AccessKey

if TYPE_CHECKING:
    from qmesh.nameserver import Registrar


class RocketMQService(Service):
    def __init__(self, context: ListenerContext) -> None:
        self._context = context
        options, wanted = context.options, [Address.parse(each) for each in context.addresses]
        advertised = addresses.advertised(wanted, options.advertise) if options.advertise else None
        self.server = RocketMQServer(context.broker, options.name, advertised)
        context.listen(self.server.initialize)
        context.announce("RocketMQ", f"broker {options.name} of {options.cluster}")
        self._registrar = self._make_registrar() if options.register else None
        if registrar := self._registrar:
            self.server.queue_finders.append(lambda topic: Deferred.fromCoroutine(registrar.queues_of(topic)))

    def startService(self) -> None:
        if self._registrar:
            self._registrar.start()

    def stopService(self) -> Deferred[None] | None:
        return self._registrar.stop().as_deferred() if self._registrar else None

    def _make_registrar(self) -> Registrar:
        from qmesh.nameserver import Registrar, RegistrationError

        context, options = self._context, self._context.options
        if options.register_as and not self._access_key():
            raise StartupError(
                f"register_as: this broker has no user {options.register_as!r} with a secret key: "
                "add one, with the same secret key as on the name servers"
            )
        uses_tls = any(Address.parse(name_server).scheme == "tls" for name_server in options.register)
        try:
            return Registrar(
                context.loop,
                options.register,
                cluster=options.cluster,
                name=options.name,
                address=addresses.advertised(context.bound("rocketmq"), options.advertise),
                source=self.server,
                epoch=context.broker.store.epoch,
                key=self._access_key,
                tls=context.tls_client("register") if uses_tls else None,
            )
        except (RegistrationError, NetError) as error:
            raise StartupError(f"register: {error}") from error

    def _access_key(self) -> AccessKey | None:
        user = self._context.users.accounts.get(self._context.options.register_as or "")
        return AccessKey(user.name, user.secret_key.decode()) if user and user.secret_key else None
