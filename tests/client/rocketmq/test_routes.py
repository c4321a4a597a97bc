import http.server
import threading

from qmesh.client import Message, MessageQueue, NoRouteCause, NoRouteError, PullConsumer
from qmesh.client.rocketmq import producer_member
from qmesh.client.rocketmq.routes import build_route
from qmesh.protocols.rocketmq.wire.bodies import BrokerData, QueueData, TopicRoute
from qmesh.protocols.rocketmq.wire.codes import Perm, Request
from qmesh.testing import TestCase
from tests.client.rocketmq.fakes import FakeClusterCase, FakeNameServer, ignore
from tests.support.processes import wait_until

ORDER = Message("orders", b"order")
ROUTE = Request.GET_ROUTEINFO_BY_TOPIC


class BuildRouteTests(TestCase):
    def test_permissions_replicas_and_a_fixed_order(self):
        brokers = [BrokerData("c", "a", {0: "h:1"}), BrokerData("c", "b", {1: "h:2"}), BrokerData("c", "c", {0: "h:3"})]
        held = [QueueData("c", 1, 1, Perm.READ), QueueData("b", 1, 1, 6), QueueData("a", 1, 2, Perm.READ_WRITE)]
        route = build_route("t", TopicRoute(brokers, held, order_topic_conf="z:1;a:1"))
        a0, a1, b0, c0, z0 = (MessageQueue("t", name[0], int(name[1])) for name in ["a0", "a1", "b0", "c0", "z0"])
        self.assertEqual((route.readable, route.writable, route.ordered), ((a0, b0, c0), (a0, a1), (z0, a0)))


class NoRouteTests(FakeClusterCase):
    def assert_no_route(self, cause, text, timeout=0.1):
        producer = self.producer()

        def error_with_the_cause():
            # On a busy machine the first try may end before the name server has answered.
            error = self.assertRaises(NoRouteError, producer.send, ORDER, timeout=timeout)
            return error.cause is cause and text in str(error)

        wait_until(error_with_the_cause, f"an error that says {text!r}")

    def test_no_name_server(self):
        self.names.stop()
        self.assert_no_route(NoRouteCause.NO_NAME_SERVER, self.names.address)
        consumer = PullConsumer(self.url, group="g", topics={"orders": "*"})
        self.assertIs(self.assertRaises(NoRouteError, consumer.start).cause, NoRouteCause.NO_NAME_SERVER)

    def test_a_silent_name_server(self):
        self.names.answers[ROUTE] = ignore
        self.assert_no_route(NoRouteCause.NO_NAME_SERVER, "no name server answered")

    def test_no_broker(self):
        self.names.brokers = []
        self.assert_no_route(NoRouteCause.NO_BROKER, "no broker is registered")

    def test_a_missing_topic_fails_without_waiting_for_the_timeout(self):
        self.names.topics = set()
        self.assert_no_route(NoRouteCause.NO_TOPIC, "missing and auto-creation is off", timeout=3600)

    def test_no_master(self):
        self.a.id = self.b.id = 1
        self.assert_no_route(NoRouteCause.NOT_WRITABLE, "start its master")


class RouteTests(FakeClusterCase):
    def test_a_new_topic_borrows_the_default_route_and_starts_on_every_broker(self):
        self.names.topics, self.a.queues, self.b.queues = {"TBW102"}, 8, 8
        producer = self.producer()
        queues = [producer.send(ORDER).queue for _ in range(16)]
        self.assertEqual(set(queues), {MessageQueue("orders", name, number) for name in "ab" for number in range(4)})
        self.assertNotEqual(queues[0].broker_name, queues[1].broker_name)

    def test_a_send_waits_for_a_broker_to_register(self):
        self.names.brokers = []
        sent = self.producer().send_async(ORDER)
        wait_until(lambda: self.names.requests[Request.GET_BROKER_CLUSTER_INFO], "the first try")
        self.names.brokers = [self.b]
        self.assertEqual(sent.result().queue.broker_name, "b")

    def test_name_servers_that_are_dead_silent_or_ignorant_are_passed_over(self):
        dead, silent, ignorant = (FakeNameServer(self.loop, []) for _ in range(3))
        dead.stop()
        silent.answers[ROUTE] = ignore
        self.names.topics.add("more")
        servers = ",".join(server.address for server in (dead, silent, ignorant, self.names))
        producer = self.producer(f"rocketmq://{servers}")
        producer.send(ORDER)
        producer.send(Message("more", b"x"))
        self.assertEqual(len(silent.requests[ROUTE]), 1)

    def test_routes_are_refreshed_and_outlast_their_name_server(self):
        self.patch(producer_member, "ROUTE_REFRESH_SECONDS", 0.02)
        self.names.brokers = [self.a]
        producer = self.producer()
        producer.send(ORDER)
        self.names.brokers = [self.a, self.b]
        wait_until(lambda: producer.send(ORDER) and self.b.stored, "the new broker to be used")
        self.names.brokers, asked = [], len(self.names.requests[ROUTE])
        wait_until(lambda: producer.send(ORDER) and len(self.names.requests[ROUTE]) > asked + 1, "two refreshes")


class LookupTests(FakeClusterCase):
    def serve(self, *pages):
        pages = list(pages)

        class Page(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                status, text = pages.pop(0) if len(pages) > 1 else pages[0]
                self.send_response_only(status)
                self.end_headers()
                self.wfile.write(text.encode())

        server = http.server.HTTPServer(("127.0.0.1", 0), Page)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        self.addCleanup(server.server_close)
        self.addCleanup(server.shutdown)
        return f"rocketmq://?lookup=http://127.0.0.1:{server.server_port}/rocketmq/nsaddr"

    def test_the_list_is_fetched_again_when_its_servers_fail(self):
        dead = FakeNameServer(self.loop, [])
        dead.stop()
        url = self.serve((200, dead.address), (200, f"{dead.address};{self.names.address}\n"))
        self.assertEqual(self.producer(url).send(ORDER).offset, 0)

    def test_a_bad_page_is_named_in_the_error(self):
        for page in [(404, ""), (200, "<html>")]:
            consumer = PullConsumer(self.serve(page), group="g", topics={"orders": "*"})
            self.assertIn("/rocketmq/nsaddr failed", str(self.assertRaises(NoRouteError, consumer.start)))
