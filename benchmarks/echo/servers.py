"""The Python servers that are not the example: `python servers.py KIND PORT [LOOPS]`."""

import sys
import threading

from twisted.internet.protocol import Factory
from twisted.protocols.basic import Int16StringReceiver

from qmesh import net

WORK_STEPS = 20_000


class TwistedEcho(Int16StringReceiver):
    def connectionMade(self):
        self.transport.setTcpNoDelay(True)

    def stringReceived(self, frame):
        self.sendString(frame)


class Echo(net.InboundHandler):
    def channel_read(self, ctx, frame):
        ctx.write(frame)

    def channel_read_complete(self, ctx):
        ctx.flush()


class BusyEcho(Echo):
    def channel_read(self, ctx, frame):
        total = 0
        for step in range(WORK_STEPS):
            total = (total * 31 + step) % 65521
        ctx.write(frame)


def serve_twisted(port):
    from twisted.internet import reactor

    reactor.listenTCP(port, Factory.forProtocol(TwistedEcho), interface="127.0.0.1")
    reactor.run()


def serve_frame_by_frame(handler_class, port, loops=1):
    def initialize(channel):
        channel.pipeline.add_last(net.LengthFieldBasedFrameDecoder(2 + 0xFFFF, width=2, strip=2))
        channel.pipeline.add_last(net.LengthFieldPrepender(width=2)).add_last(handler_class())

    initializer = net.ChannelInitializer(initialize)
    net.ServerBootstrap(net.EventLoopGroup(1), net.EventLoopGroup(loops), child_handler=initializer).bind(port)
    threading.Event().wait()


if __name__ == "__main__":
    kind, *numbers = sys.argv[1:]
    if kind == "twisted":
        serve_twisted(*map(int, numbers))
    else:
        serve_frame_by_frame({"unbatched": Echo, "busy": BusyEcho}[kind], *map(int, numbers))
