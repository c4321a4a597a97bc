import errno
import socket

from zope.interface.verify import verifyObject

from qmesh import net
from qmesh.net import Address, Framing
from qmesh.net.transports import sockets
from tests.net.support import PATIENCE, Echo, NetTestCase, Probe, eventually
from tests.support.platforms import posix_only


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


class AddressTests(NetTestCase):
    def test_forms(self):
        for text, expected in {
            5672: Address("tcp", "localhost", 5672),
            "broker.test:1": Address("tcp", "broker.test", 1),
            "[::1]:1": Address("tcp", "::1", 1),
            "tls://[::1]:1": Address("tls", "::1", 1),
            "unix:///run/a%20b": Address("unix", path="/run/a b"),
            "vm://Shop/amqp": Address("vm", "Shop", path="/amqp"),
            "vm:shop": Address("vm", "shop"),
            "tcp:5672": Address("endpoint", path="tcp:5672"),
        }.items():
            self.assertEqual(Address.parse(text), expected)
            self.assertEqual(Address.parse(str(expected)), expected)

    def test_options_are_kept_but_not_shown(self):
        address = Address.parse("vm://shop?password=secret&flag=")
        self.assertEqual(address.options, {"password": "secret", "flag": ""})
        self.assertNotIn("secret", f"{address} {address!r}")

    def test_nonsense(self):
        for text in ("", "localhost", -1, 65536, "9" * 5000, "a:70000", "tcp://a:b", "tcp://[::1", ":1", "²"):
            self.assertRaises(net.AddressError, Address.parse, text)

    def test_loopback(self):
        for host in ("127.0.0.2", "::1", "::ffff:127.0.0.1", "localhost"):
            self.assertTrue(Address("tcp", host).is_loopback)
        for host in ("0.0.0.0", "::", "", "192.0.2.1", "localhost.test"):
            self.assertFalse(Address("tcp", host).is_loopback)

    def test_an_endpoint_string_with_no_interface_means_all_of_them(self):
        for text, host in {"tcp:1": "0.0.0.0", "tcp6:1": "::", r"tcp6:port=1:interface=\:\:1": "::1"}.items():
            self.assertEqual(net.incoming_transport(text).address, Address("tcp", host, 1))

    def test_an_unknown_or_unsuitable_scheme_lists_those_that_fit(self):
        self.assert_refused(net.AddressError, "use tcp, tls, unix, vm", self.listen, Echo(), "sctp://localhost:0")
        self.assert_refused(net.AddressError, "carries datagrams", self.connect, Echo(), "udp://localhost:0")
        self.assert_refused(net.AddressError, "use udp", self.listen, Echo(), 0, framing=Framing.DATAGRAM)
        self.assert_refused(net.AddressError, "endpoint string", self.listen, Echo(), "bogus:thing")

    def test_the_plugins_keep_their_interface(self):
        from twisted.plugin import getPlugins

        plugins = [
            plugin for plugin in getPlugins(net.ITransportFactory) if verifyObject(net.ITransportFactory, plugin)
        ]
        self.assertCountEqual([plugin.scheme for plugin in plugins], ["tcp", "tls", "udp", "unix", "vm"])


class TcpTests(NetTestCase):
    def test_a_bare_port_is_loopback_in_both_families(self):
        server = self.listen(Echo(), 0)
        hosts = ["127.0.0.1", "::1"] if has_ipv6() else ["127.0.0.1"]
        self.assertEqual(server.addresses, [Address("tcp", host, server.port) for host in hosts])
        self.assertTrue(server.is_loopback)
        for address in (*server.addresses, server.port, f"localhost:{server.port}"):
            self.assert_echoes(address)

    def test_a_machine_without_ipv6(self):
        def open_ipv4_only(family, kind, real=sockets._open):
            if family == socket.AF_INET6:
                raise OSError(errno.EAFNOSUPPORT, "Address family not supported")
            return real(family, kind)

        self.patch(sockets, "_open", open_ipv4_only)
        server = self.listen(Echo(), 0)
        self.assertEqual([address.host for address in server.addresses], ["127.0.0.1"])
        self.assert_echoes(server.port)
        self.assertRaises(net.BindError, self.listen, Echo(), "[::1]:0")

    def test_a_taken_port_raises_at_once_and_leaves_nothing_bound(self):
        first = self.listen(Echo(), "[::1]:0" if has_ipv6() else 0)
        self.assert_refused(
            net.BindError, f"{first.port}: the address is already in use", self.listen, Echo(), first.port
        )
        first.close().result(PATIENCE)
        self.assert_echoes(self.listen(Echo(), first.port).port)

    def test_an_endpoint_listener_frees_its_port_by_the_time_it_has_closed(self):
        first = self.listen(Echo(), "tcp:0:interface=127.0.0.1:backlog=5")
        again = f"tcp:{first.port}:interface=127.0.0.1:backlog=5"
        self.assert_refused(net.BindError, "already in use", self.listen, Echo(), again)
        first.close().result(PATIENCE)
        self.assert_echoes(self.listen(Echo(), again).local_address)

    def test_names_are_looked_up_off_the_loop(self):
        def look_up(address):
            self.assertIsNone(net.current_loop())
            if address.host != "broker.test":
                raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
            return sockets.resolve_without_dns(Address("tcp", "localhost", address.port))

        self.patch(sockets, "look_up", look_up)
        server = self.listen(Echo(), "broker.test:0")
        self.assert_echoes(f"broker.test:{server.port}")
        self.assert_refused(net.ConnectError, "not known", self.connect, Probe(), f"typo.test:{server.port}")
        self.assert_refused(net.BindError, "not known", self.listen, Echo(), "typo.test:0")

    def test_socket_options(self):
        for wanted in (True, False):
            far = Probe()
            server = self.listen(far, no_delay=wanted, keep_alive=wanted)
            for channel in (self.connect(Probe(), server.port, no_delay=wanted, keep_alive=wanted), far.channel()):
                sock = channel.connection._socket
                self.assertEqual(bool(sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)), wanted)
                self.assertEqual(bool(sock.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)), wanted)

    @posix_only
    def test_listener_options(self):
        backlogs = []
        self.patch(
            socket.socket, "listen", lambda sock, n, real=socket.socket.listen: backlogs.append(n) or real(sock, n)
        )
        for wanted in (True, False):
            options = net.ChannelOptions(backlog=7, reuse_address=wanted)
            server = net.ServerBootstrap(self.group, child_handler=Echo(), options=options).bind("127.0.0.1:0")
            sock = server._transport._watchers[0].sock
            self.assertEqual(bool(sock.getsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR)), wanted)
        self.assertEqual(backlogs, [7, 7])

    def test_the_listener_s_handler_can_refuse_a_channel_or_fail(self):
        verdicts = iter([lambda ctx, child: None, lambda ctx, child: child.close(), lambda ctx, child: 1 / 0])

        class Doorman(net.InboundHandler):
            def channel_read(self, ctx, child):
                next(verdicts, lambda ctx, child: ctx.fire_channel_read(child))(ctx, child)

        server = net.ServerBootstrap(self.group, handler=Doorman(), child_handler=Echo()).bind(0)
        for _ in range(3):
            self.connect(Probe(), server.port).close_future.result(PATIENCE)
        self.assert_echoes(server.port)

    def test_a_peer_that_shuts_its_half_still_gets_its_reply(self):
        class Large(net.InboundHandler):
            def channel_read(self, ctx, message):
                ctx.write_and_flush(bytes(8 * 2**20))

        with socket.create_connection(("127.0.0.1", self.listen(Large()).port), PATIENCE) as peer:
            peer.sendall(b"?")
            peer.shutdown(socket.SHUT_WR)
            with peer.makefile("rb") as reply:
                self.assertEqual(len(reply.read()), 8 * 2**20)

    def test_last_words_survive_unread_input(self):
        far = Probe()
        with socket.create_connection(("127.0.0.1", self.listen(far, auto_read=False).port), PATIENCE) as peer:
            peer.sendall(b"never read")
            channel = far.channel()
            channel.write(b"goodbye")
            channel.close()
            with peer.makefile("rb") as reply:
                self.assertEqual(reply.read(), b"goodbye")


@posix_only
class UnixTests(NetTestCase):
    def test_only_a_stale_socket_file_is_replaced(self):
        path = self.make_folder() / "socket"
        path.write_text("precious")
        self.assertRaises(net.BindError, self.listen, Echo(), f"unix://{path}")
        self.assertEqual(path.read_text(), "precious")
        path.unlink()
        with socket.socket(socket.AF_UNIX) as stale:
            stale.bind(str(path))
        server = self.listen(Echo(), f"unix://{path}")
        self.assertRaises(net.BindError, self.listen, Echo(), f"unix://{path}")
        self.assert_echoes(f"unix:path={path}")
        server.close().result(PATIENCE)
        self.assertFalse(path.exists())

    def test_a_missing_folder_is_named_as_the_cause(self):
        self.assert_refused(net.BindError, "folder does not", self.listen, Echo(), f"unix://{self.make_folder()}/a/b")

    def test_a_relative_path_is_refused(self):
        self.assert_refused(net.AddressError, "ABSOLUTE", self.listen, Echo(), "unix://socket")


class UdpTests(NetTestCase):
    def serve(self, handler, **options):
        self.server = self.listen(handler, "udp://127.0.0.1:0", framing=Framing.DATAGRAM, **options)

    def dial(self, handler):
        return self.connect(handler, self.server.local_address, framing=Framing.DATAGRAM)

    def test_each_write_is_a_datagram_and_each_peer_a_channel(self):
        self.serve(Echo())
        for _ in range(2):
            near = Probe()
            client = self.dial(near)
            client.write(b"one")
            client.write_and_flush(b"two")
            self.assertEqual([near.message(), near.message()], [b"one", b"two"])
        self.assertEqual(len(self.server.children), 2)
        for channel in (client, *self.server.children):
            verifyObject(net.INetworkConnection, channel.connection)
        self.server.close()
        eventually(lambda: not self.server.children)

    def test_the_longest_silent_peer_makes_room(self):
        far = Probe()
        self.serve(far, datagram_peers_max=2)
        first, second, third = (self.dial(Probe()) for _ in range(3))
        for client in (first, second, first, third):
            client.write_and_flush(b"x")
            far.message()
        eventually(lambda: len(self.server.children) == 2)
        kept = {child.remote_address for child in self.server.children}
        self.assertEqual(kept, {first.local_address, third.local_address})

    def test_an_oversized_datagram_is_an_error(self):
        self.serve(Echo())
        near = Probe()
        self.dial(near).write_and_flush(bytes(70_000))
        self.assertIn("do not fit in a datagram", str(near.error()))
