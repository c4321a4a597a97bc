"""What is drawn from the history that the broker keeps."""

from qmesh.admin.console.charts import Span
from qmesh.testing import TestCase
from tests.admin.console.harness import ConsoleTestCase

QUEUE = "/queue?vhost=%2F&queue=q"
SPAN = Span(100_000, end_ms=200_000, choices={})


def row(names, now, samples):
    details = {"rate": now, "samples": [{"timestamp": at * 1000, "sample": value} for at, value in samples.items()]}
    return dict.fromkeys(names, now) | {f"{name}_details": details for name in names}


class ChartTests(TestCase):
    def test_a_rate_is_the_growth_of_a_counter_and_never_negative(self):
        chart = SPAN.rates(row(["publish", "deliver_get", "ack"], 10, {190: 310, 175: 10, 150: 400, 140: 0}))
        self.assertEqual((chart.top, chart.lines[0].latest), (40, 10))
        self.assertEqual(chart.lines[0].stroke, "500.0,0.0 750.0,100.0 900.0,50.0 1000.0,75.0")

    def test_the_top_is_round_and_holds_the_highest(self):
        for value, top in {0: 4, 5: 6, 10: 10, 11: 20, 999: 1000, 4001: 6000, 81_000_000: 10**8}.items():
            self.assertEqual(SPAN.backlog(row(["messages_ready", "messages_unacknowledged"], value, {})).top, top)


class HistoryTests(ConsoleTestCase):
    def wait(self, minutes):
        for _ in range(minutes):
            self.advance(60)

    def peak(self, page):
        """Of the line of ready messages, as a share of the chart's height."""
        return max(100 - float(point.split(",")[1]) for point in page.values("polyline", "points")[3].split())

    def test_an_incident_that_nobody_watched_is_on_the_spans_that_reach_back_to_it(self):
        self.declare()
        self.fill(4)
        self.wait(3)
        self.work_off()
        self.wait(20)
        for path in "/", QUEUE:
            page = self.visit(path)
            self.assertEqual((self.peak(page), self.peak(self.visit(page.link("1 h")))), (0, 100))
        self.wait(60)
        page = self.visit("/?span=1h")
        self.assertEqual((self.peak(page), self.peak(self.visit(page.link("1 d")))), (0, 100))
        self.assertNotIn("1 d", self.visit(QUEUE).texts("a"))

    def test_a_backlog_of_a_few_seconds_stays_on_the_long_spans(self):
        self.declare()
        self.advance(75 - self.broker.scheduler.monotonic_ms() / 1000 % 60)
        for count in 1, 4, 2:
            self.fill(count)
            self.advance(6)
            self.work_off()
        for _ in range(2):
            self.wait(6)
            self.fill(1)  # A history is thinned out as it grows.
            self.wait(1)
            self.work_off()
        self.assertEqual([self.peak(self.visit(path)) for path in ("/?span=1d", f"{QUEUE}&span=1h")], [100, 100])

    def test_the_chart_ends_with_the_figures_on_its_page(self):
        self.declare()
        self.wait(1)
        self.fill(3)
        self.assertIn("Ready 3", self.visit("/").texts("li"))

    def test_each_user_is_drawn_only_what_it_sees(self):
        self.declare("mine")
        self.declare("other")
        self.add_user("ann", read="^mine$")
        self.log_in("ann")
        self.fill(4, "other")
        self.wait(2)
        self.work_off("other")
        self.assertEqual((self.peak(self.visit("/")), self.peak(self.visit("/", Cookie=None))), (0, 100))
