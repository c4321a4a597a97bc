"""What the network layer promises about a whole process, each checked in a process of its own."""

import os
import socket
import sys
import textwrap
from pathlib import Path

from qmesh.testing import TestCase
from tests.support.processes import PATIENCE, ServerProcess, free_port, run

ROOT = Path(__file__).parents[2]
PRELUDE = """
import os, socket, sys, threading, time
from qmesh import net

class Echo(net.InboundHandler):
    def channel_read(self, ctx, message):
        ctx.write_and_flush(message)

def echoes(group, address):
    reply = net.ChannelFuture()
    handler = net.InboundHandler()
    handler.channel_read = lambda ctx, message: reply.set_result(message)
    net.Bootstrap(group, handler=handler).connect(address).result(60).write_and_flush(b"x")
    return reply.result(60) == b"x"

def descriptors():
    return len(os.listdir("/dev/fd"))
"""


class ProcessTests(TestCase):
    def run_script(self, script, *paths):
        """Run a script whose assertions are the test, and see that it reaches its end."""
        source = f"{PRELUDE}{textwrap.dedent(script)}\nprint('finished')"
        path = os.pathsep.join(map(str, [*paths, ROOT]))
        self.assertEqual(run(sys.executable, "-c", source, env={"PYTHONPATH": path}), "finished\n")

    def test_500_groups_leak_no_thread_or_descriptor(self):
        self.run_script("""
            import gc
            gc.disable()
            before = threading.enumerate(), descriptors()
            for number in range(500):
                with net.EventLoopGroup(2, kind=net.LOOP_KINDS[number % (len(net.LOOP_KINDS) - 1)]) as group:
                    assert echoes(group, net.ServerBootstrap(group, child_handler=Echo()).bind(0).local_address)
                assert (threading.enumerate(), descriptors()) == before, number
        """)

    def test_embedded_use_leaves_the_global_reactor_alone_and_needs_no_shutdown(self):
        self.run_script("""
            assert not {"OpenSSL", "msgspec"} & set(sys.modules)
            group = net.EventLoopGroup()
            for address in (0, "vm://a", "tcp:0:interface=127.0.0.1:backlog=5"):
                server = net.ServerBootstrap(group, child_handler=Echo()).bind(address)
                assert echoes(group, server.local_address)
            assert echoes(group, f"tcp:localhost:{server.port}")
            assert net.Bootstrap(group, handler=Echo()).connect("unknown://a").exception(60)
            assert "twisted.internet.reactor" not in sys.modules
            from twisted.python import threadable
            assert threadable.ioThread is None
        """)

    def test_timers_take_no_notice_of_a_step_of_the_wall_clock(self):
        source = """
            import time
            step, real_time = [0], time.time
            time.time = lambda: real_time() + step[0]
            from qmesh import net
            with net.EventLoopGroup(1) as group:
                loop, soon, late = group.next(), net.ChannelFuture(), net.ChannelFuture()
                loop.schedule(3600, late.set_result, None)
                step[0] = 7200
                loop.submit(lambda: loop.schedule(0.01, soon.set_result, None) and step.insert(0, -7200))
                soon.result(20)
                print(late.done())
        """
        self.assertEqual(run(sys.executable, "-c", textwrap.dedent(source), cwd=ROOT), "False\n")

    def test_the_default_size_follows_the_gil(self):
        self.run_script("""
            import sysconfig, msgspec, OpenSSL.SSL, service_identity
            free_threaded = sysconfig.get_config_var("Py_GIL_DISABLED")
            assert len(net.EventLoopGroup().loops) == (os.process_cpu_count() if free_threaded else 1)
        """)

    def test_a_forked_child_holds_none_of_the_parent_s_sockets(self):
        self.run_script("""
            before, unused = descriptors(), net.EventLoopGroup(1)
            group = net.EventLoopGroup(1)
            bootstrap = net.ServerBootstrap(group, child_handler=Echo())
            server, kept, _ = bootstrap.bind(0), bootstrap.bind(0), bootstrap.bind("vm://a")
            assert echoes(group, server.port)
            channel = net.Bootstrap(group, handler=Echo()).connect(kept.port).result(60)
            closed = channel.close_future
            here, there = socket.socketpair()
            if (child := os.fork()) == 0:
                here.close()
                assert descriptors() == before + 1
                assert "parent process" in str(net.Bootstrap(group, handler=Echo()).connect("vm://a").exception())
                assert not channel.is_active and isinstance(channel.send(b"x").exception(5), net.ClosedChannelError)
                for closing in (channel.close(), channel.abort(), server.close(), server.close_children()):
                    closing.result(5)
                try:
                    closed.result(5)
                except net.RejectedError as refusal:
                    assert "parent process" in str(refusal)
                group.shutdown()
                for fresh in (unused, net.EventLoopGroup(1)):
                    with fresh:
                        for address in (0, "vm://a"):
                            listener = net.ServerBootstrap(fresh, child_handler=Echo()).bind(address)
                            assert echoes(fresh, listener.local_address)
                there.send(b"!")
                there.recv(1)
                os._exit(0)
            there.close()
            assert here.recv(1) == b"!"
            assert echoes(group, kept.port) and echoes(group, "vm://a") and channel.is_active
            server.close().result(60)
            bootstrap.bind(server.port)
            here.close()
            assert os.waitpid(child, 0)[1] == 0
        """)

    def test_a_listener_outlasts_a_shortage_of_descriptors_without_spinning(self):
        self.run_script("""
            import contextlib, resource
            group = net.EventLoopGroup(1)
            server = net.ServerBootstrap(group, child_handler=Echo()).bind("127.0.0.1:0")
            assert echoes(group, server.port)
            tries, accept = [], socket.socket.accept
            socket.socket.accept = lambda sock: tries.append(time.monotonic()) or accept(sock)
            peer, hoard = socket.socket(), []
            resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
            with contextlib.suppress(OSError):
                while True:
                    hoard.append(os.dup(1))
            peer.connect(("127.0.0.1", server.port))
            peer.send(b"x")
            while len(tries) < 4:
                time.sleep(0.01)
            assert tries[3] - tries[1] > 0.15 and len(server.children) == 1
            for descriptor in hoard:
                os.close(descriptor)
            assert peer.recv(1) == b"x"
        """)

    def test_no_kind_of_listener_gives_peers_the_last_descriptors(self):
        self.run_script("""
            import resource
            from qmesh.net.transports.sockets import SPARE_DESCRIPTORS
            group = net.EventLoopGroup(1)
            bootstrap = net.ServerBootstrap(group, child_handler=Echo())
            servers = [bootstrap.bind(address) for address in ("127.0.0.1:0", "tcp:0:backlog=9:interface=127.0.0.1")]
            peers, hoard = [socket.socket() for _ in servers], [os.dup(1)]
            resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
            while hoard[-1] < 128 - SPARE_DESCRIPTORS:
                hoard.append(os.dup(1))
            for server, peer in zip(servers, peers):
                peer.settimeout(60)
                peer.connect(("127.0.0.1", server.port))
                assert peer.recv(1) == b""
            for descriptor in hoard:
                os.close(descriptor)
            assert all(echoes(group, server.port) for server in servers)
        """)

    def test_another_package_adds_a_transport(self):
        folder = self.make_folder()
        (folder / "twisted/plugins").mkdir(parents=True)
        (folder / "twisted/plugins/pigeon_plugin.py").write_text(
            "from qmesh.net import TransportPlugin\n"
            "pigeon = TransportPlugin('pigeon', 'pigeon:Loft', 'pigeon:Flight')\n"
        )
        (folder / "pigeon.py").write_text(
            textwrap.dedent("""
            from qmesh.net import BaseConnection, BaseTransport, ChannelFuture

            lofts = {}

            class Pigeon(BaseConnection):
                def send(self, chunks):
                    self.loop.execute(lambda: self.mate.receiver.received(b"".join(chunks)))

            class Loft(BaseTransport):
                def accept(self, loop, accepted):
                    self.addresses = [self.address]
                    lofts[self.address] = accepted

                def close(self):
                    del lofts[self.address]

            class Flight(BaseTransport):
                def connect(self, loop):
                    near, far = Pigeon(self.address, self.address), Pigeon(self.address, self.address)
                    near.mate, far.mate = far, near
                    lofts[self.address](far)
                    return loop.submit(lambda: near)
            """)
        )
        script = """
            with net.EventLoopGroup(1) as group:
                net.ServerBootstrap(group, child_handler=Echo()).bind("pigeon://home")
                assert echoes(group, "pigeon://home")
                refusal = net.Bootstrap(group, handler=Echo()).connect("dove://home").exception()
                assert "use pigeon, tcp, tls, unix, vm" in str(refusal)
        """
        self.run_script(script, folder)

    def test_the_echo_example_serves_and_stops_under_twistd(self):
        port, frames = free_port(), b"\0\2hi\0\0\xff\xff" + bytes(0xFFFF)
        command = [sys.executable, "-c", "from twisted.scripts.twistd import run; run()", "-ny"]
        env = {"ECHO_PORT": port, "ECHO_WORKERS": 2, "PYTHONPATH": ROOT}
        with (
            ServerProcess([*command, ROOT / "docs/examples/echo.tac"], ports=[port], env=env) as server,
            socket.create_connection(("127.0.0.1", port), PATIENCE) as peer,
            peer.makefile("rb") as echo,
        ):
            peer.sendall(frames)
            self.assertEqual(echo.read(len(frames)), frames)
            server.stop()
            self.assertIn("Server Shut Down", server.log)
            self.assertNotIn("Traceback", server.log)
