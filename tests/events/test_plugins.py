"""Back ends from other packages."""

import sys

from qmesh.events import Event, EventBus
from qmesh.events.backends.rocketmq.backend import RocketMQBackend
from qmesh.plugin import BackendFactory, PluginError
from qmesh.testing import TestCase
from tests.support.processes import PATIENCE, run

DECLARATION = """
from qmesh.plugin import BackendFactory
printed = BackendFactory("print", "printing:Backend")
"""
BACKEND = """
from qmesh.net import ChannelFuture

class Backend:
    def __init__(self, url, bus):
        print("open", url, bus)

    def store(self, envelope, delay):
        print("store", envelope.type, delay)
        return ChannelFuture.all_done([])

    def close(self):
        print("close")
"""
APPLICATION = """
import sys
from qmesh.events import Event, EventBus, EventBusError

def imported():
    return [name for name in ("twisted.plugins", "printing", "redis", "qmesh.client") if name in sys.modules]

EventBus("redis://127.0.0.1:1")
print(imported())
bus = EventBus("print://here", "shop")
print(imported())
bus.publish(Event("like"), delay=5)
try:
    EventBus("kafka://")
except EventBusError as error:
    print(error)
"""


class BackendPluginTests(TestCase):
    def test_a_passed_back_end_serves_its_scheme(self):
        opened, seen = [], []

        def open_backend(url, bus):
            opened.append((url, bus))
            return RocketMQBackend("vm://events-plugin?data=memory", bus)

        bus = EventBus("mine://x", "shop", plugins=[BackendFactory("mine", open_backend)])
        self.addCleanup(bus.close)
        bus.handler("like", name="record")(lambda event: seen.append(event.actor))
        self.assertEqual(opened, [])
        bus.publish(Event("like", "ann"))
        bus.drain(PATIENCE)
        self.assertEqual((opened, seen), ([("mine://x", "shop")], ["ann"]))

    def test_a_broken_or_clashing_plugin_is_named(self):
        bus = EventBus("mine://", plugins=[BackendFactory("mine", "no_such_module:Backend")])
        self.assertRaisesRegex(PluginError, "'mine' cannot load no_such_module", bus.publish, Event("like"))
        self.assertRaisesRegex(PluginError, "named 'vm'", EventBus, "vm://a", plugins=[BackendFactory("vm", print)])

    def test_an_installed_back_end_is_found_and_is_imported_only_when_used(self):
        folder = self.make_folder()
        (folder / "twisted" / "plugins").mkdir(parents=True)
        (folder / "twisted" / "plugins" / "printing_plugin.py").write_text(DECLARATION)
        (folder / "printing.py").write_text(BACKEND)
        lines = run(sys.executable, "-c", APPLICATION, env={"PYTHONPATH": str(folder)}).splitlines()
        self.assertRegex(lines.pop(4), "rediss://, print://: for another scheme, install its plugin$")
        self.assertEqual(lines, ["[]", "['twisted.plugins']", "open print://here shop", "store like 5", "close"])
