"""Echoes frames that have a 2-byte length: `ECHO_PORT=7000 ECHO_WORKERS=1 twistd -ny echo.tac`."""

import os

from twisted.application.service import Application, Service

from qmesh.net import (
    ChannelInitializer,
    EventLoopGroup,
    InboundHandler,
    LengthFieldBasedFrameDecoder,
    LengthFieldPrepender,
    ServerBootstrap,
)


class Echo(InboundHandler):
    def channel_read(self, ctx, frames):
        ctx.write(frames)

    def channel_read_complete(self, ctx):
        ctx.flush()
        if not ctx.channel.is_writable:  # The peer isn't reading its echoes, so take no more from it.
            ctx.channel.auto_read = False

    def channel_writability_changed(self, ctx):
        ctx.channel.auto_read = ctx.channel.is_writable


class EchoPipeline(ChannelInitializer):
    def init_channel(self, channel):
        # With `batch`, the frames of one read travel as one list.
        channel.pipeline.add_last(LengthFieldBasedFrameDecoder(2 + 0xFFFF, width=2, strip=2, batch=True))
        channel.pipeline.add_last(LengthFieldPrepender(width=2))
        channel.pipeline.add_last(Echo())


class EchoService(Service):
    def __init__(self, port, workers):
        self.port = port
        self.boss = EventLoopGroup(1, "echo-boss")
        self.workers = EventLoopGroup(workers, "echo-worker")

    def startService(self):
        super().startService()
        ServerBootstrap(self.boss, self.workers, child_handler=EchoPipeline()).bind(self.port)

    def stopService(self):
        super().stopService()
        stopped = self.boss.shutdown_gracefully().as_deferred()
        return stopped.addCallback(lambda _: self.workers.shutdown_gracefully().as_deferred())


application = Application("echo")
EchoService(int(os.environ.get("ECHO_PORT", 7000)), int(os.environ.get("ECHO_WORKERS", 1))).setServiceParent(
    application
)
