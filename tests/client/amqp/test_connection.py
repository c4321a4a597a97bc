"""What the contract can't show: odd peers, a failing network, and misuse."""

import functools
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import attrs
import trustme

from qmesh import AmqpMessage, BrokerInstance, BrokerOptions, amqp_connect
from qmesh.client import (
    BrokerError,
    ConfigurationError,
    InvalidMessageError,
    RequestTimeoutError,
    UnreachableError,
)
from qmesh.client.amqp import amqp010
from qmesh.net import BlockingCallError
from qmesh.protocols.amqp.versions import HEADERS, VERSION_BY_HEADER
from qmesh.testing import TestCase
from tests.client.amqp.contract import AmqpCase
from tests.support.processes import LOOPBACK, PATIENCE, free_port, wait_until
from tests.support.relay import Relay


class BrokerCase(AmqpCase, TestCase):
    def start_broker(self, listener=f"{LOOPBACK}:0", **settings):
        """Gives its port."""
        broker = BrokerInstance(BrokerOptions(data="memory", amqp=listener, **settings)).start()
        self.addCleanup(broker.stop)
        return broker.addresses("amqp")[0].port

    def at(self, *ports):
        return "amqp://" + ",".join(f"{LOOPBACK}:{port}" for port in ports)


class OpeningTests(BrokerCase):
    def failure_with_a_peer_that_answers(self, answer, times):
        """The error, and the versions that the client asked for."""

        def serve(listener):
            for _ in range(times):
                with listener.accept()[0] as peer:
                    yield VERSION_BY_HEADER[peer.recv(8)]
                    peer.sendall(answer)

        with socket.create_server((LOOPBACK, 0)) as listener, ThreadPoolExecutor(1) as pool:
            listener.settimeout(PATIENCE)
            asked = pool.submit(list, serve(listener))
            error = self.assertRaises(UnreachableError, self.connect, self.at(listener.getsockname()[1]))
            return str(error), asked.result()

    def test_each_version_is_tried_on_a_broker_that_names_one_we_lack(self):
        error, asked = self.failure_with_a_peer_that_answers(HEADERS["1.0"][0], 4)
        self.assertEqual(asked, ["0-10", "0-9-1", "0-9", "0-8"])
        self.assertIn("offers 1.0", error)

    def test_the_version_that_a_broker_names_is_tried_next_and_only_once(self):
        self.assertEqual(
            self.failure_with_a_peer_that_answers(HEADERS["0-8"][0], 4)[1], ["0-10", "0-8", "0-9-1", "0-9"]
        )

    def test_a_peer_that_is_no_broker(self):
        self.assertIn("not AMQP", self.failure_with_a_peer_that_answers(b"HTTP/1.1 400 Bad Request\r\n", 1)[0])

    def test_a_peer_that_says_nothing(self):
        with socket.create_server((LOOPBACK, 0)) as listener:
            url = self.at(listener.getsockname()[1])
            self.assertIn("0.05 s", str(self.assertRaises(UnreachableError, self.connect, url, connect_timeout=0.05)))

    def test_a_pinned_version_does_not_step_down(self):
        url = self.at(self.start_broker(exclude="0-10"))
        self.assertIn("offers 0-9-1", str(self.assertRaises(UnreachableError, self.connect, url, version="0-10")))

    def test_dead_hosts_are_passed_over_or_all_named(self):
        dead, live = [free_port(), free_port()], self.start_broker()
        self.assertEqual(self.connect(self.at(*dead, live)).address, f"tcp://{LOOPBACK}:{live}")
        error = str(self.assertRaises(UnreachableError, self.connect, self.at(*dead)))
        self.assertEqual([port for port in dead if str(port) in error], dead)

    def test_tls_checks_the_certificate(self):
        authority, folder = trustme.CA(), self.make_folder()
        authority.cert_pem.write_to_path(folder / "ca.pem")
        authority.issue_cert(LOOPBACK).private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
        url = f"amqps://{LOOPBACK}:{self.start_broker(f'tls://{LOOPBACK}:0?cert={folder}/server.pem')}"
        self.assertEqual(self.connect(f"{url}?ca={folder}/ca.pem").version, "0-10")
        self.assertIn("certificate", str(self.assertRaises(UnreachableError, self.connect, url)))

    def test_first_use_opens_it(self):
        connection = amqp_connect(f"vm://{self.name()}?data=memory", **self.client)
        self.addCleanup(connection.shutdown)
        self.assertIsNone(connection.version)
        self.assertEqual(connection.declare_queue("q"), "q")
        self.assertRaises(UnreachableError, amqp_connect(self.at(free_port())).declare_queue, "q")

    def test_as_a_service_it_waits_for_its_broker(self):
        port, errors = free_port(), []
        connection = amqp_connect(self.at(port), on_error=errors.append, **self.client)
        connection.startService()
        declared = connection.declare_queue_async("q")
        wait_until(lambda: len(errors) > 1, "a second attempt")
        self.start_broker(f"{LOOPBACK}:{port}")
        self.assertEqual(declared.result(), "q")
        return connection.stopService()


class OutageTests(BrokerCase):
    def setUp(self):
        self.port = self.start_broker()
        self.relay = Relay(self.port)
        self.addCleanup(self.relay.close)
        self.url = self.at(self.relay.port)

    def test_with_no_broker_things_time_out_and_say_why(self):
        connection = amqp_connect(self.at(free_port()), timeout=0.05, on_error=lambda _: None)
        self.addCleanup(connection.shutdown)
        for future in (connection.declare_queue_async("q"), connection.publish_async("", "q", "x")):
            self.assertIn("no broker was reached", str(self.assertRaises(UnreachableError, future.result)))

    def test_a_broker_that_leaves_a_request_unanswered_is_given_up(self):
        connection = self.connect(timeout=0.2)
        self.relay.mute()
        self.assertRaises(RequestTimeoutError, connection.declare_queue, "q")
        self.assertIsInstance(connection.errors.get(timeout=PATIENCE), RequestTimeoutError)

    def test_an_answer_that_lies_unread_while_the_client_is_busy_is_not_late(self):
        connection = self.connect(self.at(self.port, self.relay.port), version="0-9-1")
        connection.publish("", connection.declare_queue("q"), "first")
        link = connection._failover.connection
        link.parameters = connection._parameters = attrs.evolve(link.parameters, timeout=0.5)
        flush, other = link._flush, self.connect()

        def flush_and_stall(_):
            """Runs while the loop reads the other connection, so timers come before the next read."""
            flush()
            time.sleep(0.7)

        link._flush = lambda: other.message_count_async("q").add_done_callback(flush_and_stall)
        connection.publish("", "q", "second")
        self.assertEqual(connection.message_count("q"), 2)
        link._flush = flush
        self.assertTrue(connection.errors.empty())

    def test_a_broker_that_confirms_nothing_is_left_for_the_next(self):
        """Its heartbeats are not missed."""
        connection = self.connect(self.at(self.relay.port, self.port), heartbeat=600)
        connection.declare_queue("q")
        connection.publish("", "q", "first")
        link = connection._failover.connection
        link.parameters = attrs.evolve(link.parameters, timeout=0.05)
        self.relay.mute()
        connection.publish("", "q", "second")
        self.assertIsInstance(connection.errors.get(timeout=PATIENCE), RequestTimeoutError)
        self.assertEqual(connection.address, f"tcp://{LOOPBACK}:{self.port}")

    def test_an_exclusive_queue_that_the_lost_connection_still_holds_is_waited_for(self):
        connection = self.connect(version="0-9-1", heartbeat=600)
        consumer = connection.consume(name := connection.declare_queue())
        self.relay.mute()
        connection._failover.connection.channel.abort()
        reports = [connection.errors.get(timeout=PATIENCE) for _ in range(3)]
        self.assertEqual([report.code for report in reports[1:]], [405, 405])
        self.relay.cut()
        connection.publish("", name, "back")
        self.assertEqual(self.take(consumer, 1)[0].body, b"back")

    def test_unconfirmed_messages_are_bounded(self):
        connection = self.connect(pending_max=2)
        name = connection.declare_queue("q")
        self.relay.mute()
        first, _ = (connection.publish_async("", name, body) for body in "ab")
        room = connection.room()
        on_the_loop = connection._loop.submit(connection.publish_async, "", name, "c")
        self.assertFalse(on_the_loop.result().done() or room.done() or first.done())
        self.relay.cut()
        room.result(PATIENCE)
        connection.flush()
        self.assertEqual(self.drain(connection, name), [b"a", b"b", b"c"])

    def test_missed_heartbeats_end_a_connection(self):
        connections = [self.connect(heartbeat=1, version=version) for version in ("0-10", "0-9-1")]
        self.relay.mute()
        for connection in connections:
            self.assertIn("heartbeat", str(connection.errors.get(timeout=PATIENCE)))
            self.assertEqual(connection.declare_queue("q"), "q")

    def test_what_another_broker_refuses_is_reported_and_the_rest_goes_on(self):
        other = self.start_broker(exclude="0-10,0-9-1")
        self.connect(self.at(other)).declare_exchange("clash", "topic")
        self.connect(self.at(self.port)).declare_queue("theirs")
        connection = self.connect()
        connection.declare_exchange("clash", "fanout")
        lost, kept = connection.consume("theirs"), connection.consume(connection.declare_queue("ours"))
        self.relay.target_port = other
        self.relay.cut()
        connection.publish("", "ours", "moved")
        self.assertEqual((self.take(kept, 1)[0].body, connection.version), (b"moved", "0-9"))
        self.assert_refused(404, lost.receive)
        reports = [connection.errors.get() for _ in range(connection.errors.qsize())]
        self.assertEqual([report.code for report in reports if isinstance(report, BrokerError)], [530, 404])

    def test_a_cancelled_consumer_and_its_auto_delete_queue_stay_gone(self):
        connection = self.connect()
        connection.consume(connection.declare_queue("brief", auto_delete=True)).cancel()
        self.relay.cut()
        connection.errors.get(timeout=PATIENCE)
        self.assert_refused(404, connection.message_count, "brief")

    def test_a_listener_that_fails_stops_nothing(self):
        connection = self.connect(on_error=lambda _: connection.declare_queue("blocks"))
        with self.assertLogs("qmesh.client") as logs:
            self.relay.cut()
            self.assertEqual(connection.declare_queue("q"), "q")
        self.assertIsInstance(logs.records[0].exc_info[1], BlockingCallError)


class MisuseTests(BrokerCase):
    def setUp(self):
        self.url = f"vm://{self.name()}?data=memory&message_bytes_max=1KiB"

    def test_an_exclusive_queue_keeps_its_messages_through_a_refusal_in_0_10(self):
        connection = self.connect(version="0-10")
        connection.publish("", name := connection.declare_queue(), "kept")
        connection.declare_exchange("by-header", "headers")
        self.assertRaises(BrokerError, connection.bind, name, "by-header", arguments={"x-match": "neither"})
        connection.declare_queue(name, exclusive=True)
        self.assertEqual(self.take(connection.consume(name), 1)[0].body, b"kept")
        connection.delete_queue(name)
        self.assert_refused(404, connection.message_count, name)
        self.assertEqual(connection.message_count(connection.declare_queue(name, exclusive=True)), 0)
        self.assertTrue(connection.errors.empty())

    def test_bad_settings_names_and_bodies(self):
        for settings in [{"version": "1.0"}, {"timeout": 0}, {"heartbeat": 0.5}, {"on_error": "log"}]:
            self.assertRaises(ConfigurationError, amqp_connect, self.url, **settings)
        connection = self.connect()
        for name in ("", "q" * 256, "\udcff", None):
            self.assertRaises(ConfigurationError, connection.get, name)
        self.assertRaises(ConfigurationError, connection.consume, "q", prefetch=0)
        self.assertRaises(InvalidMessageError, connection.publish, "", "q", 17)
        unfit = [("ttl", -1), ("ttl", "5"), ("priority", 256), ("timestamp", 5), ("type", 5), ("headers", {1: 2})]
        for name, value in unfit:
            error = self.assertRaises(
                InvalidMessageError, connection.publish, "", "q", AmqpMessage("x", **{name: value})
            )
            self.assertIn(f"{name} must be", str(error))

    def test_a_header_that_the_broker_has_made_larger_than_may_be_sent_is_received(self):
        def without_exchange(publication):
            header = header_of(publication)
            header.delivery.exchange = None
            return header

        header_of = amqp010._header_of
        self.patch(amqp010, "_header_of", without_exchange)
        connection, exchange, headers = self.connect(), "x" * 255, {"big": bytes(2**18 - 200)}
        connection.declare_exchange(exchange)
        connection.bind(connection.declare_queue("q"), exchange)
        connection.publish(exchange, "", AmqpMessage("x", headers=headers))
        self.assertEqual(connection.get("q").message.headers, headers)

    def test_what_would_cost_the_connection_is_not_sent(self):
        deep = functools.reduce(lambda inner, _: {"in": inner}, range(40), {})
        for version in ("0-10", "0-9-1"):
            connection = self.connect(version=version)
            self.assertRaises(InvalidMessageError, connection.publish, "", "q", AmqpMessage("x", headers=deep))
            self.assertRaises(ConfigurationError, connection.declare_queue, "q", arguments={"big": bytes(2**19)})
            self.assertTrue(connection.errors.empty())

    def test_the_message_that_ended_a_session_is_found_among_its_batch(self):
        for version in ("0-10", "0-9-1", "0-8"):
            connection = self.connect(version=version)
            name = connection.declare_queue(version)
            connection.publish("", name, "a")
            bodies = [b"b", bytes(2000), b"c"]
            publish = functools.partial(connection.publish_async, "", name)
            confirms = connection._loop.submit(list, map(publish, bodies)).result()
            self.assertEqual([type(each.exception()) for each in confirms], [type(None), BrokerError, type(None)])
            self.assertEqual(list(dict.fromkeys(self.drain(connection, name))), [b"a", b"b", b"c"])

    def test_many_requests_at_once_take_turns(self):
        connection = self.connect()
        name = connection.declare_queue()
        self.assertEqual({future.result() for future in [connection.get_async(name) for _ in range(500)]}, {None})
