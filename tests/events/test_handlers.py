import functools
import importlib
import runpy
import sys
import textwrap
import uuid

from qmesh.events import EventBus, HandlerError
from qmesh.events.handlers import Policy
from qmesh.testing import TestCase

IMPORTS = """
from twisted.plugin import IPlugin
from zope.interface import implementer, provider
from qmesh.events import EventBus, IEventHandler
"""

MAILER = """
@implementer(IPlugin, IEventHandler)
class Mailer:
    event_types = ["like", "comment"]
    def handle(self, event): ...
"""


def notify(event):
    pass


class RegistrationTests(TestCase):
    def setUp(self):
        self.bus = EventBus("vm://unused")

    def assert_refused(self, text, function, *types, **settings):
        error = self.assertRaises(HandlerError, lambda: self.bus.handler(*types, **settings)(function))
        self.assertIn(text, str(error))

    def test_decorator_returns_the_function_and_names_it_by_its_module(self):
        self.assertIs(self.bus.handler("like", "comment")(notify), notify)
        self.assertEqual(self.bus.handlers, {"tests.events.test_handlers.notify": ["like", "comment"]})

    def test_name_is_the_same_in_a_script_and_a_tac_file(self):
        path = self.make_folder() / "shop.py"
        path.write_text("@bus.handler('like')\ndef notify(event): ...")
        runpy.run_path(str(path), {"bus": self.bus}, "__main__")
        in_tac = EventBus("vm://unused")
        exec(compile(path.read_text(), "shop.tac", "exec"), {"bus": in_tac})
        self.assertEqual([*self.bus.handlers, *in_tac.handlers], ["shop.notify"] * 2)

    def test_mistakes(self):
        def generator(event):
            yield

        self.bus.handler("like")(notify)
        self.assert_refused("two handlers are called", notify, "comment")
        self.assert_refused("no event types", notify, name="other")
        self.assert_refused('write @bus.handler("like")', None, notify)
        self.assert_refused("cannot name an event type", notify, "*", name="other")
        self.assert_refused("two event types called 'Policy'", notify, Policy, "Policy", name="other")
        self.assert_refused("cannot name a handler", lambda event: None, "like")
        self.assert_refused("pass name=", functools.partial(notify), "like")
        self.assert_refused("one argument", lambda: None, "like", name="other")
        self.assert_refused("generator", generator, "like")
        self.assert_refused("concurrency is 0", notify, "like", concurrency=0)
        self.assert_refused("retries is 1.5", notify, "like", retries=1.5)
        self.assertEqual(len(self.bus.handlers), 1)

    def test_only_a_handler_that_is_gone_can_be_retired(self):
        self.bus.handler("like", name="notify")(notify)
        self.assertIn("still takes", str(self.assertRaises(HandlerError, self.bus.retire, "notify", "like")))
        self.assertRaises(HandlerError, self.bus.retire, "other")

    def test_back_off_doubles_up_to_an_hour(self):
        policy = Policy(retries=10_000, backoff=1.5, concurrency=1)
        self.assertEqual([policy.delay_after(failures) for failures in (1, 2, 3, 10_000)], [1.5, 3, 6, 3600])


class DiscoveryTests(TestCase):
    def setUp(self):
        self.bus = EventBus("vm://unused")

    def make_package(self, **modules):
        folder, self.package = self.make_folder(), f"app{uuid.uuid4().hex}"
        for name, source in ({"__init__": ""} | modules).items():
            path = folder / self.package / f"{name}.py"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(IMPORTS + textwrap.dedent(source))
        self.patch(sys, "path", [str(folder), *sys.path])
        return self.package

    def found(self):
        return {name.removeprefix(f"{self.package}."): types for name, types in self.bus.handlers.items()}

    def test_scan_finds_classes_and_objects_once_each(self):
        package = self.make_package(
            mail=MAILER,
            reexport="from .mail import Mailer\nfrom flask import request",
            __main__="raise SystemExit",
            **{
                "deep/__init__": "",
                "deep/counters": """
                    @implementer(IEventHandler)
                    class Base:
                        def handle(self, event): ...
                    class Counter(Base):
                        event_types = ["like"]
                        def __init__(self, name):
                            self.name = name
                    daily, weekly = Counter("daily"), Counter("weekly")

                    @provider(IEventHandler)
                    class Static:
                        event_types = ["poke"]
                        @staticmethod
                        def handle(event): ...
                    class Unrelated: ...
                """,
            },
        )
        self.bus.scan(package)
        self.bus.scan(importlib.import_module(package))
        expected = {"daily": ["like"], "weekly": ["like"], "deep.counters.Static": ["poke"]}
        self.assertEqual(self.found(), expected | {"mail.Mailer": ["like", "comment"]})

    def test_module_that_cannot_be_imported_is_not_passed_over(self):
        package = self.make_package(**{"deep/__init__": "import no_such_library"})
        self.assertRaises(ModuleNotFoundError, self.bus.scan, package)

    def test_broken_handler_classes_are_explained(self):
        for change, text in [
            ("del Mailer.event_types", "has no event_types"),
            ("Mailer.event_types = 'like'", "give a list"),
            ("Mailer.__init__ = lambda self, server: None", "register an instance"),
            ("Mailer.retries = -1", "retries is -1"),
        ]:
            package = self.make_package(mail=MAILER + change)
            self.assertIn(text, str(self.assertRaises(HandlerError, self.bus.scan, package)))

    def test_twisted_plugins(self):
        package = self.make_package(mail=MAILER + "mailer = Mailer()")
        self.bus.load_plugins(importlib.import_module(package))
        self.assertEqual(self.found(), {"mail.Mailer": ["like", "comment"]})
