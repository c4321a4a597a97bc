from qmesh.events.backends.rocketmq.layout import Layout
from qmesh.events.envelopes import Subscription
from qmesh.testing import TestCase


class GroupNameTests(TestCase):
    def test_it_begins_with_the_bus_and_fits_every_broker_however_long_the_names(self):
        for bus in "shop", "b" * 64:
            groups = {Layout(bus).group_of(Subscription(start + "handler" * 30, "paid")) for start in "ab"}
            self.assertEqual(len(groups), 2)
            for group in groups:
                self.assertTrue(group.startswith(f"{bus}-"), group)
                self.assertLessEqual(len(group), 120)
