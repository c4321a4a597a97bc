"""Routes and twisted.web resources that plugins add."""

from twisted.web.resource import Resource
from twisted.web.server import NOT_DONE_YET
from twisted.web.static import File

from qmesh.plugin import HttpRoutes, Routes, authorization
from qmesh.service.options import plugins_with
from tests.admin.harness import HttpTestCase, request_bytes, responses_in, server_for


class Form(Resource):
    isLeaf = True

    def render_POST(self, request):
        request.addCookie("a", "1")
        request.addCookie("b", "2")
        request.setHeader("Content-Type", "text/plain")
        request.setResponseCode(202)
        return b"%s %s %s" % (request.call.user.name.encode(), b"/".join(request.postpath), request.args[b"word"][0])


class Later(Resource):
    def render_GET(self, request):
        self.request, self.ends = request, []
        request.notifyFinish().addBoth(self.ends.append)
        return NOT_DONE_YET


class PluginTests(HttpTestCase):
    def serve(self, *plugins):
        self.broker.plugins = plugins_with(plugins)
        self.server = server_for(self.node)

    def mount(self, resource):
        routes = Routes()
        routes.mount("/ext/own", resource, requires=authorization.login)
        self.serve(HttpRoutes("own", routes))

    def test_a_resource_gets_the_form_and_the_user_and_sets_the_reply(self):
        self.mount(Form())
        form = {"Content-Type": "application/x-www-form-urlencoded"}
        response = self.request("POST", "/ext/own/x/y", b"word=hello", headers=form)
        self.assertEqual((response.status, response.body), (202, b"guest x/y hello"))
        self.assertEqual(response.headers.get_all("Set-Cookie"), ["a=1", "b=2"])
        self.assertEqual(response.headers["Content-Type"], "text/plain")
        self.assertEqual(response.headers["X-Content-Type-Options"], "nosniff")
        self.assertEqual(self.request("GET", "/ext/own").status, 405)

    def test_a_resource_is_behind_the_login_and_the_limits(self):
        self.mount(Form())
        self.add_user("ann")
        self.assertEqual(self.request("POST", "/ext/own", user=None).status, 401)
        self.assertEqual(self.request("POST", "/ext/own", headers={"Origin": "http://other.example"}).status, 403)
        self.assertEqual(self.request("POST", "/ext/own", user="ann", headers={"Content-Length": 5 << 20}).status, 413)

    def test_a_stock_file_resource_streams_and_the_connection_goes_on(self):
        folder, content = self.make_folder(), bytes(range(256)) * 1000
        (folder / "big.bin").write_bytes(content)
        self.mount(File(str(folder)))
        requests = [request_bytes("GET", f"/ext/own/{name}") for name in ["big.bin", "none", "%2E%2E/big.bin"]]
        whole, missing, outside = self.exchange_bytes(self.connect(), b"".join(requests))
        self.assertEqual((whole.body, missing.status, outside.status), (content, 404, 404))
        head = self.request("HEAD", "/ext/own/big.bin")
        self.assertEqual((head.headers["Content-Length"], head.body), ("256000", b""))

    def test_a_resource_may_answer_later_and_hears_when_its_client_goes(self):
        self.mount(later := Later())
        channel = self.connect()
        self.assertEqual(self.exchange_bytes(channel, request_bytes("GET", "/ext/own")), [])
        for piece in [b"one ", b"two"]:
            later.request.write(piece)
            self.pump()
        later.request.finish()
        self.pump()
        self.assertEqual((responses_in(channel.read_outbound_bytes())[0].body, later.ends), (b"one two", [None]))
        self.exchange_bytes(channel, request_bytes("GET", "/ext/own"))
        channel.abort()
        self.pump()
        self.assertEqual([end.type.__name__ for end in later.ends], ["ConnectionDone"])

    def test_a_broken_or_clashing_plugin_is_logged_and_the_api_stays(self):
        clashing = Routes()
        clashing.get("/api/whoami", requires=authorization.public)(lambda call: "taken over")
        self.serve(HttpRoutes("broken", "no_such_module:routes"), HttpRoutes("clashing", clashing))
        broken, clash = (str(failure.value) for failure in self.flushLoggedErrors())
        self.assertIn("'broken' cannot load no_such_module:routes", broken)
        self.assertIn("GET /api/whoami is served already", clash)
        self.assertEqual(self.get("/api/whoami")["name"], "guest")
