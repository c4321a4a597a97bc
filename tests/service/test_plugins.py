"""Listeners, exchange types and message formats that other packages add."""

import pickle
import socket
import ssl
import subprocess
import sys
import textwrap

import attrs
import pika
from twisted.application.service import Service
from twisted.internet.protocol import Factory
from twisted.internet.task import deferLater
from twisted.protocols.wire import Echo
from zope.interface import implementer

from qmesh import BrokerInstance, BrokerOptions, VmBroker, plugin
from qmesh.broker import MemoryDisk
from qmesh.plugin import ICodec, IListener, Listener, Message, MessageFormat, OptionError, Setting, StartupError, values
from qmesh.testing import TemporaryBroker, TestCase
from tests.net.support import certificates, eventually
from tests.support.logs import capture_log
from tests.support.processes import PATIENCE, is_listening


def serve_echo(context):
    context.listen(Factory.forProtocol(Echo))


ECHO = Listener("echo", serve_echo, "Echoes.", [Setting("echo_bytes", 10, values.size, "Unused.")])


class PluginTestCase(TestCase):
    def dial(self, broker):
        address = broker.addresses("echo")[0]
        return self.enterContext(socket.create_connection((address.host, address.port), PATIENCE))

    def assert_echoes(self, peer):
        peer.sendall(b"x")
        self.assertEqual(peer.recv(1), b"x")


class ListenerTests(PluginTestCase):
    def test_every_exported_name_loads(self):
        self.assertEqual([name for name in plugin.__all__ if getattr(plugin, name) is None], [])
        self.assertIn("Listener", plugin.__all__)

    def test_its_settings_are_like_any_other(self):
        options = BrokerOptions(plugins=[ECHO], echo=0, echo_bytes="1KiB")
        self.assertEqual((options.echo, options.echo_bytes, attrs.evolve(options)), (("0",), 1024, options))
        self.assertEqual(BrokerOptions(plugins=[ECHO]).echo_bytes, 10)
        self.assertRaisesRegex(OptionError, "^echo_bytes: .*64MB", BrokerOptions, plugins=[ECHO], echo_bytes="lots")
        self.assertRaisesRegex(OptionError, "did you mean echo", BrokerOptions, plugins=[ECHO], ecko=0)
        self.assertRaisesRegex(OptionError, "no setting 'echo'", BrokerOptions, echo=0)

    def test_it_is_off_unless_named(self):
        eager = attrs.evolve(ECHO, default_port="0", in_process=True)
        with TemporaryBroker(plugins=[eager]) as broker:
            self.assertEqual(broker.addresses("echo"), [])

    def test_it_keeps_its_port_through_a_restart_of_the_test_broker(self):
        with TemporaryBroker(plugins=[ECHO], echo=0) as broker:
            port, peer = broker.addresses("echo")[0].port, self.dial(broker)
            self.assert_echoes(peer)
            broker.restart()
            self.assertEqual((peer.recv(1), broker.addresses("echo")[0].port), (b"", port))
            self.assert_echoes(self.dial(broker))

    def test_a_vm_url_can_name_it(self):
        with VmBroker("vm://echoing?data=memory&echo=0", plugins=[ECHO]) as broker:
            self.assert_echoes(self.dial(broker.instance))

    def test_the_context_supplies_tls_and_the_connection_limit(self):
        files = certificates()
        settings = {"echo": "tls://127.0.0.1:0", "tls_certificate": files.server, "connections_max": 1, "workers": 2}
        client = ssl.create_default_context(cafile=files.ca)
        with BrokerInstance(plugins=[ECHO], data="memory", **settings) as broker:
            self.assert_echoes(self.enterContext(client.wrap_socket(self.dial(broker), server_hostname="localhost")))
            self.assertEqual(self.dial(broker).recv(1), b"")

    def test_a_stock_protocol_is_not_read_while_its_peer_leaves_replies_unread(self):
        with BrokerInstance(plugins=[ECHO], data="memory", echo=0) as broker:
            peer, sent = self.dial(broker), 0
            peer.settimeout(0.2)
            with self.assertRaises(TimeoutError):
                while sent < 64 << 20:
                    sent += peer.send(bytes(1 << 16))
            peer.settimeout(PATIENCE)
            while sent:
                sent -= len(peer.recv(1 << 20)) or self.fail("the echo was cut short")

    def test_its_service_runs_on_the_loop_and_is_awaited_before_its_port_closes(self):
        seen = []

        class Watching(Service):
            def __init__(self, context):
                self.loop, self.port = context.loop, context.listen(Factory.forProtocol(Echo))[0].port

            def startService(self):
                seen.append(self.loop.in_event_loop())

            def stopService(self):
                return deferLater(self.loop.reactor, 0, lambda: seen.append(is_listening(self.port)))

        BrokerInstance(plugins=[Listener("echo", Watching, "")], data="memory", echo=0).start().stop()
        self.assertEqual(seen, [True, True])

    def test_broken_and_clashing_plugins_are_named(self):
        @implementer(IListener)
        class Incomplete:
            name = "incomplete"

        for plugins, expected in [
            ([ECHO, attrs.evolve(ECHO, help="Another.")], "two IListener plugins are named 'echo'"),
            ([Listener("amqp", serve_echo, "")], "two IListener plugins are named 'amqp'"),
            ([Listener("workers", serve_echo, "")], "'workers' adds the setting workers, which is taken"),
            ([Incomplete()], "incomplete.*Incomplete.*make_service"),
            ([ECHO, "echo"], "'echo' is not a plugin"),
            ([MessageFormat(1, "mine", PickleCodec)], "'amqp-0-9-1' and 'mine' share id 1"),
        ]:
            self.assertRaisesRegex(
                StartupError, expected, lambda each=plugins: BrokerInstance(plugins=each, data="memory").start()
            )
        broker = BrokerInstance(plugins=[Listener("echo", "no_such_module:serve", "")], data="memory", echo=0)
        self.assertRaisesRegex(StartupError, "'echo' cannot load no_such_module:serve", broker.start)

    def test_installed_plugins_are_searched_only_for_a_name_that_is_not_built_in(self):
        folder = self.make_folder() / "twisted" / "plugins"
        folder.mkdir(parents=True)
        (folder / "broken.py").write_text("import a_missing_library")
        script = f"""
            import sys
            sys.path.append({str(folder.parent.parent)!r})
            from qmesh import BrokerInstance, BrokerOptions
            from qmesh.plugin import OptionError, Role
            from qmesh.service.sources import server_options
            flags = dict.fromkeys(["amqp", "rocketmq", "nameserver", "http"], "0") | {{"data": "memory"}}
            kubernetes = {{"QMESH_SERVICE_HOST": "x", "QMESH_PORT_5672_TCP_ADDR": "x"}}
            BrokerInstance(server_options(Role.ALL_IN_ONE, flags, kubernetes, None)).start().stop()
            print("twisted.plugins" in sys.modules)
            try:
                BrokerOptions(lines=0)
            except OptionError as error:
                print(error)
        """
        output = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], capture_output=True, text=True).stdout
        self.assertRegex(output, r"^False\nthere is no setting 'lines'.*a plugin failed to load.*a_missing_library")


class ExchangeTypeTests(TestCase):
    def test_a_matcher_that_cannot_be_imported_refuses_the_declaration(self):
        broker = self.enterContext(TemporaryBroker(plugins=[plugin.ExchangeType("x-mine", "no_such_module:Matcher")]))
        connection = self.enterContext(pika.BlockingConnection(pika.URLParameters(broker.amqp_url)))
        with self.assertRaisesRegex(pika.exceptions.AMQPError, "x-mine.* cannot load no_such_module"):
            connection.channel().exchange_declare("e", "x-mine")


@implementer(ICodec)
class PickleCodec:
    def encode(self, neutral):
        return Message(200, pickle.dumps(neutral), len(neutral.body))

    def decode(self, message):
        return pickle.loads(message.payload)


class FormatTests(PluginTestCase):
    def test_messages_wait_while_their_format_is_not_installed(self):
        settings, log = {"disk": MemoryDisk(), "amqp": 0}, capture_log(self)
        with_format = BrokerInstance(plugins=[MessageFormat(200, "pickle", PickleCodec)], **settings)
        with with_format as broker, pika.BlockingConnection(pika.URLParameters(broker.amqp_url)) as connection:
            connection.channel().queue_declare("q", durable=True)
            for format, body in [(200, b"pickled"), (1, b"plain")]:
                message = broker.core.codecs[format].encode(plugin.NeutralMessage(body=body, routing_key="q"))
                broker.core.loop.submit(broker.core.virtual_host("/").publish, "", "q", message).result()
        for instance, expected in [(BrokerInstance(**settings), b"plain"), (with_format, b"pickled")]:
            with instance as broker, pika.BlockingConnection(pika.URLParameters(broker.amqp_url)) as connection:
                channel = connection.channel()
                self.assertEqual(next(channel.consume("q", auto_ack=True, inactivity_timeout=PATIENCE))[2], expected)
        eventually(lambda: [line for line in log if "no installed plugin reads message format 200" in line])
