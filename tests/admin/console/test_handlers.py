"""The dead letters of an event bus's handlers, in the console."""

from qmesh.bus_names import BusNames
from tests.admin.console.harness import ConsoleTestCase

ERROR = 'Traceback:\n  File "shop.py", line 3\n    charge()\nValueError: <b>card</b> is invalid'


class HandlerTests(ConsoleTestCase):
    def test_letters_are_found_by_handler_paged_and_replayed(self):
        for number in range(25):
            self.fail_in_handler("shop", "billing/charge", f"event-{number}", ERROR)
        self.fail_in_handler("shop", "mail", "for the other handler")
        page = self.visit(self.visit("/dead-letters").link("billing/charge"))
        self.assertIn("Died in handler billing/charge: ValueError: <b>card</b> is invalid", page.text)
        self.assertIn('File "shop.py", line 3', page.text)
        self.assertNotIn("for the other handler", page.text)
        paged = self.all_of("/api/handlers/shop/billing%2Fcharge/dead-letters", limit=4)
        self.assertCountEqual([each["body"] for each in paged], [f"event-{number}" for number in range(25)])

        self.post(page.form("Replay this letter"), status=303)
        group = self.broker.groups.ensure(BusNames("shop").group("billing/charge", "paid")).group_name
        self.assertIn("Handler billing/charge on bus shop", self.visit("/groups").text)
        page = self.visit(self.visit(f"/group?group={group}").link("See its dead letters"))
        done = self.visit(self.post(page.form("Replay them all"), status=303).headers["location"])
        self.assertEqual(done.title, "Replayed 24 dead letters")
        self.assertEqual(self.broker.topics.find("qmesh-later-shop").message_count, 25)
        self.assertEqual([each["name"] for each in self.all_of("/api/dead-letters")], ["mail"])
