"""A service registry, as a server and a client. Run it to see them talk: `python service_registry.py [ADDRESS]`."""

import sys
from collections import deque

import msgspec

from qmesh.net import (
    Bootstrap,
    ChannelFuture,
    ChannelInitializer,
    ClosedChannelError,
    EventLoopGroup,
    IdleStateHandler,
    InboundHandler,
    LengthFieldBasedFrameDecoder,
    LengthFieldPrepender,
    ObjectCodec,
    ServerBootstrap,
    TypedHandler,
)

HEARTBEAT_SECONDS = 10


class Register(msgspec.Struct, tag=True):
    service: str
    address: str


class Lookup(msgspec.Struct, tag=True):
    service: str


class Heartbeat(msgspec.Struct, tag=True):
    pass


class Addresses(msgspec.Struct, tag=True):
    addresses: list[str]


def add_codecs(pipeline, incoming):
    pipeline.add_last(LengthFieldBasedFrameDecoder(64 * 1024, strip=4))
    pipeline.add_last(LengthFieldPrepender())
    pipeline.add_last(ObjectCodec(incoming))


class Registry(InboundHandler):
    """Shared by all channels and pinned to one loop, so it needs no lock. An entry lives as long as its channel."""

    def __init__(self):
        self.entries = {}

    def channel_read(self, ctx, request):
        if isinstance(request, Heartbeat):
            return
        if isinstance(request, Register):
            self.entries.setdefault(ctx.channel, {})[request.service] = request.address
        found = [offered[request.service] for offered in self.entries.values() if request.service in offered]
        ctx.write(Addresses(sorted(found)))

    def channel_read_complete(self, ctx):
        ctx.flush()

    def user_event_triggered(self, ctx, idle):
        ctx.close()

    def channel_inactive(self, ctx):
        self.entries.pop(ctx.channel, None)


def serve(group, address):
    registry, registry_loop = Registry(), group.next()

    def initialize(channel):
        channel.pipeline.add_last(IdleStateHandler(reader_idle=3 * HEARTBEAT_SECONDS))
        add_codecs(channel.pipeline, Register | Lookup | Heartbeat)
        channel.pipeline.add_last(registry, loop=registry_loop)

    return ServerBootstrap(group, child_handler=ChannelInitializer(initialize)).bind(address)


class RegistryClient(TypedHandler):
    """Replies come in the order of the requests. Any thread may ask."""

    message_type = Addresses
    sharable = False

    def __init__(self):
        self.waiting = deque()

    def connect(self, group, address):
        def initialize(channel):
            self.channel = channel
            channel.pipeline.add_last(IdleStateHandler(writer_idle=HEARTBEAT_SECONDS))
            add_codecs(channel.pipeline, Addresses)
            channel.pipeline.add_last(self)

        return Bootstrap(group, handler=ChannelInitializer(initialize)).connect(address)

    def ask(self, request):
        reply = ChannelFuture(self.channel.loop)
        self.channel.loop.execute(self._send, request, reply)
        return reply

    def _send(self, request, reply):
        self.waiting.append(reply)
        if self.channel.is_active:
            self.channel.write_and_flush(request)
        else:
            self.channel_inactive(None)

    def message_received(self, ctx, message):
        self.waiting.popleft().set_result(message.addresses)

    def user_event_triggered(self, ctx, idle):
        ctx.write_and_flush(Heartbeat())

    def channel_inactive(self, ctx):
        while self.waiting:
            self.waiting.popleft().set_exception(ClosedChannelError("the registry has gone"))


def main(address="0"):
    with EventLoopGroup(2) as group:
        server = serve(group, address)
        billing, shop = RegistryClient(), RegistryClient()
        billing.connect(group, server.local_address).result()
        shop.connect(group, server.local_address).result()
        billing.ask(Register("billing", "10.0.0.7:8080")).result()
        print("billing is at", shop.ask(Lookup("billing")).result())


if __name__ == "__main__":
    main(*sys.argv[1:])
