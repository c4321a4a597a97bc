import io
import threading
from unittest.mock import Mock

from twisted.internet import error, interfaces
from twisted.internet.defer import Deferred
from twisted.internet.endpoints import clientFromString, connectProtocol, serverFromString
from twisted.internet.protocol import Factory, Protocol
from twisted.protocols.basic import FileSender
from twisted.web import client, server, static
from twisted.web.http_headers import Headers
from zope.interface import implementer
from zope.interface.verify import verifyObject

from qmesh import net
from qmesh.net.transports import vm
from qmesh.net.transports.pipe import WINDOW_BYTES, PipeEnd
from tests.net.support import PATIENCE, Echo, NetTestCase, Probe, eventually, unique_name


@implementer(net.IVmProvider)
class Provider:
    """Serves an echo at /one and /two while it has clients."""

    def __init__(self, listen):
        self.listen = listen
        self.clients = 0
        self.history = []

    def acquire(self, address):
        assert net.current_loop() is None
        if "refuse" in address.options:
            raise PermissionError("another process has it")
        if not self.clients:
            self.history.append(("start", dict(address.options)))
            self.servers = [self.listen(Echo(), f"vm://{address.host}/{service}") for service in ("one", "two")]
        self.clients += 1
        return self.release

    def release(self):
        self.clients -= 1
        if not self.clients:
            net.ChannelFuture.all_done(server.close() for server in self.servers).result(PATIENCE)
            self.history.append("stop")


class OnDemandTests(NetTestCase):
    def setUp(self):
        self.url = f"vm://{unique_name()}"
        self.provider = Provider(self.listen)
        verifyObject(net.IVmProvider, self.provider)
        self.patch(vm, "_providers", lambda: [self.provider])

    def test_starts_with_the_first_client_and_stops_with_the_last(self):
        first = self.assert_echoes(f"{self.url}/one?data=memory")
        second = self.assert_echoes(f"{self.url}/two")
        first.close().result(PATIENCE)
        self.assertEqual(self.provider.history, [("start", {"data": "memory"})])
        second.close().result(PATIENCE)
        self.assertEqual(self.provider.history[1:], ["stop"])

    def test_a_lease_holds_it_between_connections(self):
        with net.hold_vm(self.url) as lease:
            for _ in range(2):
                self.assert_echoes(f"{self.url}/one").close().result(PATIENCE)
        lease.release()
        self.assertEqual((self.provider.history, self.provider.clients), ([("start", {}), "stop"], 0))

    def test_clients_that_come_and_go_together_are_all_served(self):
        self.group.next()

        def visit():
            for _ in range(10):
                self.assert_echoes(f"{self.url}/one").close().result(PATIENCE)

        for visitor in [net.ChannelFuture.in_thread("visitor", visit) for _ in range(4)]:
            visitor.result(PATIENCE)
        self.assertEqual((self.provider.clients, self.provider.history[-1]), (0, "stop"))

    def test_failures_reach_the_client_and_hold_nothing(self):
        self.assertRaises(PermissionError, self.connect, Probe(), f"{self.url}/one?refuse=1")
        self.assert_refused(net.ConnectError, f"{self.url}/two", self.connect, Probe(), f"{self.url}/three")
        self.assertEqual(self.provider.history, [("start", {}), "stop"])

    def test_a_client_that_gave_up_releases_what_it_started(self):
        go_on, listen = threading.Event(), self.provider.listen
        self.provider.listen = lambda *args: go_on.wait(PATIENCE) and listen(*args)
        self.assertRaises(net.ConnectError, self.connect, Probe(), f"{self.url}/one", connect_timeout=0.01)
        go_on.set()
        eventually(lambda: "stop" in self.provider.history)

    def test_a_bound_address_or_a_plain_name_asks_no_provider(self):
        self.assert_echoes(self.listen(Echo(), f"{self.url}/mine").local_address)
        self.assertRaises(net.ConnectError, self.connect, Probe(), self.url)
        self.assertEqual(self.provider.history, [])

    def test_bad_addresses(self):
        self.listen(Echo(), self.url)
        self.assert_refused(net.BindError, "already", self.listen, Echo(), f"{self.url}/")
        self.assertRaises(net.AddressError, self.listen, Echo(), "vm://")
        self.assertRaises(net.AddressError, net.hold_vm, "tcp://localhost:1")


class PipeTests(NetTestCase):
    def test_a_send_does_not_hide_that_the_backlog_has_moved(self):
        loops = net.EmbeddedEventLoop(), net.EmbeddedEventLoop()
        near, far = (PipeEnd(None, None) for _ in loops)
        near.join(far)
        receiver = Mock()
        near.start(loops[0], receiver)
        far.start(loops[1], Mock())
        near.send([bytes(WINDOW_BYTES + 1)])
        loops[1].run_pending_tasks()
        near.send([b"x"])
        loops[0].run_pending_tasks()
        self.assertEqual((near.pending_bytes, receiver.sent.call_count), (0, 1))


class Collector(Protocol):
    def __init__(self):
        self.data = b""
        self.lost = Deferred()

    def dataReceived(self, data):
        self.data += data

    def connectionLost(self, reason):
        self.lost.callback(reason.type)


class StockTwistedTests(NetTestCase):
    def setUp(self):
        from twisted.internet import reactor

        self.reactor = reactor
        self.name = f"vm:{unique_name()}"

    async def serve(self, factory):
        port = await serverFromString(self.reactor, self.name).listen(factory)
        verifyObject(interfaces.IListeningPort, port)
        self.addCleanup(port.stopListening)

    def dial(self, protocol):
        return connectProtocol(clientFromString(self.reactor, self.name), protocol)

    async def test_twisted_web(self):
        page = bytes(range(256)) * 4000
        site = server.Site(static.Data(page, "application/octet-stream"), timeout=None)
        site.resource.isLeaf = True
        await self.serve(site)
        http = await self.dial(client.HTTP11ClientProtocol())
        response = await http.request(client.Request(b"GET", b"/", Headers({b"host": [b"vm"]}), None))
        self.assertTrue(await client.readBody(response) == page)
        await http.abort()
        await net.ReactorEventLoop(self.reactor).submit(int)

    async def test_a_producer_is_held_back_while_the_reader_is_paused(self):
        source = io.BytesIO(bytes(2**21))

        class Upload(Protocol):
            def connectionMade(self):
                sent = FileSender().beginFileTransfer(source, self.transport)
                sent.addCallback(lambda _: self.transport.loseConnection())

        class Paused(Collector):
            def connectionMade(self):
                self.transport.pauseProducing()

        await self.serve(Factory.forProtocol(Upload))
        reader = await self.dial(Paused())
        for interface in (interfaces.ITransport, interfaces.IConsumer, interfaces.IPushProducer):
            verifyObject(interface, reader.transport)
        for _ in range(20):
            await net.ReactorEventLoop(self.reactor).submit(int)
        self.assertTrue(0 < source.tell() < 2**19)
        reader.transport.resumeProducing()
        self.assertEqual((await reader.lost, len(reader.data)), (error.ConnectionDone, 2**21))

    async def test_a_stock_client_reaches_a_pipeline(self):
        class Greeter(net.InboundHandler):
            def channel_active(self, ctx):
                ctx.write(b"hello")
                ctx.close()

        self.listen(Greeter(), self.name)
        reader = await self.dial(Collector())
        await reader.lost
        self.assertEqual(reader.data, b"hello")

    async def test_twisted_s_own_errors(self):
        with self.assertRaises(error.ConnectionRefusedError):
            await self.dial(Collector())
        await self.serve(Factory.forProtocol(Protocol))
        with self.assertRaises(error.CannotListenError):
            await self.serve(Factory.forProtocol(Protocol))
