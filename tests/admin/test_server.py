"""Guards, logins, routing and paging."""

from twisted.logger import capturedLogs, formatEvent

from qmesh.admin import api, authorization, node, views
from qmesh.admin.console import plugin as console
from qmesh.admin.routing import Routes
from qmesh.broker import Permission
from qmesh.net import Address
from qmesh.testing.disk import SimulatedDisk
from tests.admin.harness import PASSWORD, HttpTestCase, request_bytes, responses_in

FAR = Address("tcp", "192.0.2.7", 40000)


class GuardTests(HttpTestCase):
    hosts = ("MQ.example.org", "advertised.example.org:10911", "")

    def status(self, path="/api/whoami", method="GET", **headers):
        return self.request(method, path, headers={k.replace("_", "-"): v for k, v in headers.items()}).status

    def test_own_names_are_answered(self):
        self.user = self.add_user("ann").name  # guest is not let in under other names than loopback's
        for host in ["localhost", "127.0.0.1:1", "[::1]:15672", "mq.example.org.:80", "advertised.example.org", None]:
            self.assertEqual(self.status(Host=host), 200, host)

    def test_other_names_are_refused_even_where_no_login_is_needed(self):
        for host in ["other.example", "localhost.other.example", "localhost@other.example", "", "192.0.2.1", "a, b"]:
            self.assertEqual((self.status(Host=host), self.status("/healthz", Host=host)), (403, 403), host)
        self.assertIn("http_hosts", self.request("GET", "/healthz", headers={"Host": "other.example"}).reason)

    def test_the_probes_take_any_name(self):
        self.assertEqual([self.status(path, Host="qmesh.default.svc") for path in ("/livez", "/readyz")], [200, 200])

    def test_the_address_that_the_client_reached_is_a_name(self):
        channel = self.connect(FAR, Address("tcp", "192.0.2.1", 15672))
        [response] = self.exchange_bytes(channel, request_bytes("GET", "/healthz", headers={"Host": "192.0.2.1:15672"}))
        self.assertEqual(response.status, 200)

    def test_another_site_changes_nothing(self):
        for origin in ["http://other.example", "http://localhost:8000", "null", ""]:
            self.assertEqual(self.status("/api/queues/%2F/q", "PUT", Origin=origin), 403, origin)
        for site in ["cross-site", "same-site"]:
            self.assertEqual(self.status(Sec_Fetch_Site=site), 403)
        self.assertEqual(self.host.queues, {})
        own = {"Origin": "http://localhost:15672", "Sec_Fetch_Site": "same-origin"}
        self.assertEqual(self.status("/api/queues/%2F/q", "PUT", **own), 201)

    def test_every_reply_has_the_security_headers(self):
        for path in ["/healthz", "/api/none", "/api/queues", "/a b"]:
            headers = self.request("GET", path).headers
            self.assertIn("default-src 'none'", headers["Content-Security-Policy"])
            self.assertEqual(headers["X-Content-Type-Options"], "nosniff")


class LoginTests(HttpTestCase):
    def test_a_browser_is_challenged_and_a_script_is_not(self):
        self.assertIn("Basic", self.request("GET", "/api/whoami", user=None).headers["WWW-Authenticate"])
        response = self.request("GET", "/api/whoami", password="wrong", headers={"X-Requested-With": "qmesh"})
        self.assertEqual((response.status, response.json["error"]), (401, "not_authorised"))
        self.assertIsNone(response.headers["WWW-Authenticate"])

    def test_unreadable_credentials_are_refused(self):
        for value in ["Bearer abc", "Basic", "Basic !!!", "Basic Z3Vlc3Q=", "Basic /zpn", "Basic é"]:
            self.get("/api/whoami", headers={"Authorization": value}, status=401)

    def test_guest_is_for_loopback_and_until_an_administrator_exists(self):
        self.assertEqual(
            self.get("/api/whoami"), {"name": "guest", "tags": ["administrator"], "is_internal_user": True}
        )
        self.assertEqual(self.exchange_bytes(self.connect(FAR), request_bytes("GET", "/api/whoami"))[0].status, 401)
        self.add_user("root", ["administrator"])
        self.get("/api/whoami", status=401)
        [response] = self.exchange_bytes(self.connect(FAR), request_bytes("GET", "/api/whoami", user="root"))
        self.assertEqual(response.json["name"], "root")

    def test_each_request_on_a_connection_logs_in_for_itself(self):
        self.add_user("ann")
        logins = [{"user": "ann"}, {"user": None}, {"user": "ann", "password": "wrong"}, {}]
        data = b"".join(request_bytes("GET", "/api/whoami", **login) for login in logins)
        names = [response.json.get("name") for response in self.exchange_bytes(self.connect(), data)]
        self.assertEqual(names, ["ann", None, None, "guest"])

    def test_no_reply_or_log_holds_a_secret(self):
        secrets = {"password": "s3cret-password", "secret_key": "s3cret-signing-key"}
        with capturedLogs() as events:
            replies = [
                self.request("PUT", "/api/users/ann", secrets),
                self.request("PUT", "/api/users/ann", secrets | {"tags": 5}),
                self.request("PUT", "/api/users/ann", {"password_hash": "s3cret-hash"}),
                self.request("PUT", "/api/users/ann", b'{"password": "s3cret'),
                self.request("GET", "/api/whoami", user="ann", password="s3cret-guess"),
                self.request("POST", "/api/definitions", {"parameters": [{"value": "amqp://u:s3cret@host"}]}),
                *(self.request("GET", "/api/" + path) for path in ["users", "users/ann", "definitions"]),
            ]
        self.assertEqual([reply.status for reply in replies], [201, 400, 400, 400, 401, 200, 200, 200, 200])
        told = "".join([*map(formatEvent, events), *(reply.body.decode() for reply in replies)])
        for secret in ["s3cret", PASSWORD, self.broker.users.get("ann").password_hash.rpartition("$")[2]]:
            self.assertNotIn(secret, told)


class RoutingTests(HttpTestCase):
    routes = Routes()
    routes.get("/api/things/{name}", requires=authorization.login)(lambda call, name: name)
    routes.get("/api/things/special", requires=authorization.login)(lambda call: "literal")
    routes.get("/api/broken", requires=authorization.login)(lambda call: 1 / 0)

    def test_a_literal_beats_a_parameter(self):
        self.assertEqual(self.get("/api/things/special/"), "literal")
        self.assertEqual(self.get("/api/things/a%2Fb%20%C3%A9+"), "a/b é+")

    def test_bad_paths_are_refused(self):
        for path, status in [
            ("none", 404),
            ("things/%FF", 400),
            ("things/" + "a" * 1025, 414),
            ("things/a?b=%FF", 400),
        ]:
            self.get("/api/" + path, status=status)
        response = self.request("PUT", "/api/things/a")
        self.assertEqual((response.status, response.headers["Allow"]), (405, "GET"))

    def test_a_fault_is_logged_and_not_shown(self):
        self.assertNotIn("division", self.get("/api/broken", status=500)["reason"])
        self.assertEqual(len(self.flushLoggedErrors(ZeroDivisionError)), 1)

    def test_no_two_real_routes_clash(self):
        shapes = [each.shape for each in (*api.make_routes(), *console.make_routes())]
        self.assertEqual(len(shapes), len(set(shapes)))


class DiskTests(HttpTestCase):
    def make_disk(self):
        return SimulatedDisk()

    def test_a_change_is_answered_only_once_it_is_synced(self):
        waiting, channel = [], self.connect()
        self.broker.when_synced = lambda done, failed: waiting.append(done)
        self.assertEqual(self.exchange_bytes(channel, request_bytes("PUT", "/api/queues/%2F/q")), [])
        waiting.pop()()
        self.assertEqual(responses_in(channel.read_outbound_bytes())[0].status, 201)

    def test_a_failed_disk_acknowledges_nothing(self):
        self.assertEqual(self.get("/healthz", user=None), {"status": "ok"})
        self.disk.fails_syncs = True
        channel = self.connect()
        channel.write_inbound(request_bytes("PUT", "/api/queues/%2F/q"))
        channel.advance(1)
        self.assertEqual(responses_in(channel.read_outbound_bytes())[0].status, 503)
        self.ask("PUT", "/api/queues/%2F/other", status=503)
        self.assertNotIn("other", self.host.queues)
        self.assertIn("failed", self.get("/healthz", user=None, status=503)["reason"])
        self.get("/api/aliveness-test/%2F", status=503)
        self.flushLoggedErrors()

    def test_a_full_disk_is_admitted_without_naming_a_queue_to_strangers(self):
        self.ask("PUT", "/api/queues/%2F/payroll")
        self.put_message("", "payroll")
        self.disk.fill(leaving_bytes=1 << 20)
        self.loop.advance(2)
        reason = self.get("/healthz", user=None, status=503)["reason"]
        self.assertIn("nearly full", reason)
        self.assertNotIn("payroll", reason)
        self.assertIn("payroll", self.get("/api/health/checks/alarms", status=503)["reason"])
        self.assertIn("payroll", self.get("/api/overview")["blocked"])
        self.add_user("ann", read="^ann")
        for path in ["/api/overview", "/api/aliveness-test/%2F", "/queues"]:
            told = self.request("GET", path, user="ann").body
            self.assertEqual((b"nearly full" in told, b"payroll" in told), (True, False), path)
        self.broker.users.permit("ann", "/", Permission(write=".*"))
        refused = self.request("POST", "/api/exchanges/%2F//publish", {"routing_key": "k", "payload": ""}, user="ann")
        for told in refused.reason, self.request("GET", "/api/health/checks/alarms", user="ann").reason:
            self.assertEqual(("nearly full" in told, "payroll" in told), (True, False))
        self.get("/api/aliveness-test/%2F", status=503)
        self.ask("POST", "/api/exchanges/%2F//publish", {"routing_key": "payroll", "payload": ""}, status=503)
        self.ask("DELETE", "/api/queues/%2F/payroll")


class PagingTests(HttpTestCase):
    def declare(self, count):
        names = [f"q{number * 7919 % count:04}" for number in range(count)]
        for name in names:
            self.host.declare_queue(name, None, durable=False)
        return sorted(names)

    def names(self, query):
        return [row["name"] for row in self.get(f"/api/queues?{query}")]

    def test_pages_cover_the_list_once(self):
        names = self.declare(1203)
        pages = [self.get(f"/api/queues?page={page}&page_size=500&columns=name") for page in (1, 2, 3, 4)]
        self.assertEqual([row["name"] for page in pages for row in page["items"]], names)
        counts = {"page": 3, "page_size": 500, "page_count": 3, "total_count": 1203, "filtered_count": 1203}
        self.assertEqual(pages[2], pages[2] | counts | {"item_count": 203})
        self.assertEqual(self.names("sort_reverse=true&columns=name"), names[::-1])

    def test_filters_sorts_and_columns(self):
        self.declare(12)
        for name in ["q0003", "q0003", "q0010"]:
            self.put_message("", name)
        self.host.declare_queue("z", None, arguments={"x-max-length": 5})
        self.assertEqual(self.names("name=Q001"), ["q0010", "q0011"])
        self.assertEqual(self.names("name=1$&use_regex=true"), ["q0001", "q0011"])
        self.assertEqual(self.names("sort=messages&sort_reverse=true")[:2], ["q0003", "q0010"])
        self.assertEqual(self.names("sort=arguments.x-max-length&sort_reverse=true")[0], "z")
        rows = self.get("/api/queues?name=q0003&columns=name,message_stats.publish,none")
        self.assertEqual(rows, [{"name": "q0003", "message_stats": {"publish": 2}}])
        self.assertEqual(self.names("name=none"), [])

    def test_bad_parameters_are_refused(self):
        for query in [
            "page=0",
            "page=x",
            "page_size=501",
            "sort_reverse=2",
            "name=(&use_regex=true",
            "columns=" + "a," * 65,
        ]:
            self.get(f"/api/queues?{query}", status=400)

    def test_any_user_may_search_by_a_pattern_that_would_stall_another_engine(self):
        self.add_user("ann", read=".*")
        for name in "a" * 200 + "!", "aaa":
            self.host.declare_queue(name, None)
        found = self.get("/api/queues?name=%5E(A%2B)%2B$&use_regex=true&columns=name", user="ann")
        self.assertEqual(found, [{"name": "aaa"}])

    def test_costly_rows_let_the_loop_turn_after_each(self):
        self.declare(5)
        steps, describe, yield_to_loop = [], views.queue_definition, node.Node.yield_to_loop
        self.patch(node, "SLICE_SECONDS", 0)
        self.patch(views, "queue_definition", lambda queue: steps.append("r") or describe(queue))
        self.patch(node.Node, "yield_to_loop", lambda each: steps.append(" ") or yield_to_loop(each))
        for query in ["", "page=1", "sort=arguments"]:
            self.get(f"/api/queues?{query}")
        self.assertEqual("".join(steps).split(), ["r"] * 20)

    def test_a_long_list_lets_the_loop_turn_and_outlives_its_queues(self):
        names, channel, sizes = self.declare(1500), self.connect(), []

        def watch():
            sizes.append(channel.connection.bytes_written + sum(map(len, channel.outbound)))
            if len(sizes) == 8:
                self.host.clear()
            if len(sizes) < 40:
                self.loop.execute(watch)

        self.loop.execute(watch)
        channel.received(request_bytes("GET", "/api/queues"))
        self.assertEqual([row["name"] for row in responses_in(channel.read_outbound_bytes())[0].json], names)
        self.assertGreater(len(set(sizes)), 1500 // 200)
