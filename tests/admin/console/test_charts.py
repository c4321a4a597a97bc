"""The history, and what is drawn from it."""

from qmesh.admin.console import charts, history
from qmesh.admin.console.history import Counts, Histories, Sample
from qmesh.testing import TestCase
from tests.admin.console.harness import ConsoleTestCase

NOTHING = Counts(0, 0, 0, 0, 0)


def samples(figure, values):
    return [Sample(at, NOTHING._replace(**{figure: value})) for at, value in values.items()]


class ChartTests(TestCase):
    def test_a_rate_is_the_growth_of_a_counter_and_never_negative(self):
        chart = charts.rates(samples("published", {100: 0, 110: 400, 115: 10, 130: 310}))
        self.assertEqual((chart.top, chart.span_seconds, chart.lines[0].latest), (40, 30, 20))
        self.assertEqual(chart.lines[0].stroke, "333,0.0 500,100.0 1000,50.0")

    def test_the_top_is_round_and_holds_the_highest(self):
        for value, top in {0: 4, 5: 6, 10: 10, 11: 20, 999: 1000, 4001: 6000, 81_000_000: 10**8}.items():
            self.assertEqual(charts.backlog(samples("ready", {0: value})).top, top)

    def test_one_sample_gives_no_rate(self):
        self.assertIsNone(charts.rates(samples("published", {0: 7})).lines[0].latest)


class HistoryTests(ConsoleTestCase):
    def setUp(self):
        super().setUp()
        self.histories, self.reads = Histories(), []

    def watch(self, subject):
        async def read():
            self.reads.append(subject)
            return NOTHING

        return self.histories.record(self.broker, subject, NOTHING, read)

    def wait(self, seconds):
        for _ in range(seconds):
            self.advance(1)

    def test_looks_are_the_samples_and_those_are_bounded(self):
        for _ in range(200):
            self.wait(2)
            self.watch("a")
            kept = self.watch("a")
        self.assertEqual((len(kept), self.reads), (150, []))

    def test_a_timer_fills_in_and_gives_up_when_nobody_returns(self):
        self.watch("a")
        self.wait(33)
        self.assertEqual((len(self.watch("a")), len(self.reads)), (8, 6))
        self.wait(history.KEPT_SECONDS + 10)
        self.reads.clear()
        self.wait(20)
        self.assertEqual((self.reads, len(self.watch("a"))), ([], 1))

    def test_at_the_limit_the_longest_unseen_ends(self):
        self.patch(history, "HISTORIES_MAX", 2)
        for subject in "abac":
            self.watch(subject)
            self.wait(1)
        self.wait(20)
        self.assertEqual(set(self.reads), {"a", "c"})

    def test_the_chart_ends_with_the_figures_on_its_page(self):
        self.declare()
        self.visit("/")
        self.fill(3)
        self.assertIn("Ready 3", self.visit("/").texts("li"))

    def test_each_user_is_drawn_only_what_it_sees(self):
        self.declare("mine")
        self.declare("other")
        self.add_user("ann", read="^mine$")
        self.visit("/")
        self.log_in("ann")
        self.visit("/")
        self.fill(4, "mine")
        self.fill(400, "other")
        self.wait(2)
        for cookie, rate, ready in [(self.cookie, 2, 4), (None, 202, 404)]:
            legends = self.visit("/", Cookie=cookie).texts("li")
            self.assertEqual((legends[0], legends[3]), (f"Published {rate}", f"Ready {ready}"))

    def test_a_monitor_who_loses_the_tag_adds_nothing_to_the_shared_history(self):
        self.declare()
        self.fill(4)
        self.add_user("ann", ["monitoring"])
        self.log_in("ann")
        self.visit("/")
        self.broker.users.put("ann", tags=[])
        self.wait(12)
        self.assertNotIn(",100.0", self.visit("/", Cookie=None).values("polyline", "points")[3])

    def test_a_deleted_queue_ends_its_history_quietly(self):
        self.declare()
        self.visit("/queue?vhost=%2F&queue=q")
        self.ask("DELETE", "/api/queues/%2F/q")
        self.wait(12)
        self.declare()
        self.assertEqual(self.visit("/queue?vhost=%2F&queue=q").texts("li")[0], "Published …")
