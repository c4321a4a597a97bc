import http.client
import threading
from contextlib import closing

from qmesh import BrokerInstance, BrokerOptions
from qmesh.admin import routing, server
from qmesh.testing import TestCase


class FirstRequestTests(TestCase):
    def test_the_loop_goes_on_while_the_first_clients_wait_for_imports(self):
        for module, name in [(routing, "load_routes"), (server, "load_templates")]:
            for workers in [1, 2]:
                with BrokerInstance(BrokerOptions(data="memory", http=0, workers=workers)) as broker:
                    self.visit_while_held_up(broker, module, name)

    def visit_while_held_up(self, broker, module, name):
        begun, may_end, slow = threading.Event(), threading.Event(), getattr(module, name)

        def held_up(*arguments):
            begun.set()
            self.assertTrue(may_end.wait(30), "the loop was held")
            return slow(*arguments)

        patch = self.patch(module, name, held_up)
        authority = broker.http_url.split("/")[2]
        clients = [http.client.HTTPConnection(authority, timeout=60) for _ in range(3)]
        for client in clients:
            client.request("GET", "/", headers={"Accept": "text/html"})
        self.assertTrue(begun.wait(30))
        clients.pop().close()
        broker.core.loop.execute(may_end.set)
        for client in clients:
            with closing(client):
                self.assertIn(b"Overview", client.getresponse().read())
        patch.restore()
