"""The console in headless Chromium, on a broker with real clients."""

import re
import sys
import zipfile
from pathlib import Path
from urllib.parse import urlsplit

import pika
import pytest
from playwright.sync_api import expect, sync_playwright

from qmesh import Message, Producer, PullConsumer
from tests.support.processes import PATIENCE, require_tool, run, wait_until

CHECKOUT = Path(__file__).parents[3]
FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
]
PHONE = {"width": 320, "height": 640}
PAGES = ["Queues", "Topics", "Groups", "Disk", "Connections", "Trace", "Delayed", "Dead letters", "Overview"]
MARKUP = '"><img src=/planted><marquee>/../%41</title>'
ODD_NAME = f"{MARKUP}\u202eשלם{'w' * 150}"
ODD_NAME_SHOWN = ODD_NAME.replace("\u202e", r"\u202e")
PASSWORD = "correct horse"

expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=require_tool("chromium", "chromium"), args=FLAGS)
        yield chromium
        chromium.close()


@pytest.fixture
def page(browser, qmesh_broker):
    """At phone width. The test fails if a request leaves the broker, or the browser refuses or misses anything."""
    requests, complaints = [], []
    with browser.new_context(base_url=qmesh_broker.http_url, viewport=PHONE) as context:
        context.set_default_timeout(PATIENCE * 1000)
        context.on("request", lambda request: requests.append(request.url))
        context.on("console", lambda message: complaints.append(message.text))
        yield context.new_page()
    assert requests
    assert [
        url for url in requests if not url.startswith(qmesh_broker.http_url + "/") or url.endswith("/planted")
    ] == []
    assert [text for text in complaints if "status of 401" not in text] == []


@pytest.fixture
def channel(qmesh_broker):
    parameters = pika.URLParameters(qmesh_broker.amqp_url)
    parameters.client_properties = {"connection_name": ODD_NAME}
    with pika.BlockingConnection(parameters) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        yield channel


def check(page, title):
    """The page has that title, its styles, no element from a client, and nothing past the edge."""
    expect(page.locator("h1")).to_have_text(title)
    expect(page).to_have_title(f"{title} · qmesh")
    expect(page.locator("main")).to_have_css("display", "flex")
    expect(page.locator("main img, marquee, script")).to_have_count(0)
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"], title


def follow(page, link, title=None):
    """On a page that reloads itself, pause first as a reader would."""
    page.get_by_role("link", name=link, exact=True).first.click()
    expect(page.locator("h1")).to_have_text(title or link)
    page.wait_for_load_state()
    if urlsplit(page.url).path in ("/", "/queue"):
        page.get_by_role("link", name="Live · Pause").click()
        expect(page.get_by_role("link", name="Go live")).to_be_visible()
    check(page, title or link)


def press(page, button, title):
    page.get_by_role("button", name=button, exact=True).click()
    check(page, title)


def test_a_new_broker_says_what_to_do_and_warns_of_a_full_disk(page, qmesh_broker):
    page.goto("/trace")
    for name in PAGES:
        follow(page, name)
        expect(page.locator(".empty h2")).to_be_visible()
    expect(page.locator("pre")).to_contain_text(f"QMESH_URL={qmesh_broker.http_url}")
    for url in (qmesh_broker.amqp_url, qmesh_broker.rocketmq_url):
        expect(page.get_by_text(url, exact=True)).to_be_visible()

    qmesh_broker.fill_disk()
    page.reload()
    expect(page.get_by_role("alert")).to_contain_text("Publishers are blocked")
    follow(page, "See what holds the disk", "Disk")


def test_charts_move_by_themselves_and_the_keyboard_pauses_them(page, channel):
    channel.queue_declare("jobs")
    page.goto("/")
    expect(page.locator(".legend li", has_text="Ready")).to_have_text("Ready 0")
    page.evaluate("scrollTo(0, 300)")
    for _ in range(40):
        channel.basic_publish("", "jobs", b"work")
    expect(page.locator(".legend li", has_text="Ready")).to_have_text("Ready 40")
    backlog = page.get_by_role("img", name="Backlog").locator("polyline").first
    expect(backlog).to_have_attribute("points", re.compile(r"^\d+,100\.0 .*1000,0\.0$"))
    expect(page.get_by_role("img", name="Rates").locator("polyline").first).to_have_attribute(
        "points", re.compile(r",\d\d?\.")
    )
    expect(page.locator("h1")).not_to_be_in_viewport()  # The reader's place is kept.

    def pause():
        """A reload between the two keys calls for another try."""
        with page.expect_navigation() as navigation:
            page.keyboard.press("Tab")
            page.keyboard.press("Enter")
        return "refresh" not in navigation.value.headers

    page.goto("/")
    wait_until(pause, "the first link to pause the page")
    check(page, "Overview")


def test_queues_messages_and_dead_letters(page, channel, qmesh_broker):
    channel.queue_declare("..")
    channel.queue_declare(ODD_NAME, arguments={"x-dead-letter-exchange": "", "x-dead-letter-routing-key": ".."})
    channel.queue_bind(ODD_NAME, "amq.topic", MARKUP)
    for body in (MARKUP + "y" * 300, b"\xff\xfe" * 40, "third"):
        channel.basic_publish("amq.topic", MARKUP, body, pika.BasicProperties(headers={ODD_NAME: MARKUP}))
        channel.basic_reject(channel.basic_get(ODD_NAME)[0].delivery_tag, requeue=False)
    assert len(qmesh_broker.queue_messages("..")) == 3

    page.goto("/dead-letters")
    follow(page, "..", "Dead letters")
    expect(page.get_by_role("button")).to_have_count(0)  # Each must be asked for first.
    page.get_by_text("Replay…").first.click()
    check(page, "Dead letters")
    press(page, "Replay this letter", "Replayed 1 dead letter")
    follow(page, "Back to the dead letters", "Dead letters")
    page.get_by_text("Replay all…").click()
    press(page, "Replay them all", "Replayed 2 dead letters")

    follow(page, "Disk")
    follow(page, "Overview")
    follow(page, "Queues")
    follow(page, "Ready", "Queues")
    expect(page.locator("tbody a")).to_have_text([ODD_NAME_SHOWN, ".."])
    page.get_by_role("searchbox").fill("<marquee>")
    press(page, "Filter", "Queues")
    expect(page.locator("tbody a")).to_have_text([ODD_NAME_SHOWN])
    follow(page, ODD_NAME_SHOWN)
    expect(page.get_by_role("cell", name=MARKUP).last).to_be_visible()
    follow(page, "Browse messages", "Messages")
    expect(page.locator("pre")).to_contain_text([MARKUP, "ff fe ff fe", "third"])
    page.get_by_text("Properties and headers").first.click()
    check(page, "Messages")

    follow(page, "Trace")
    page.get_by_role("searchbox").fill(MARKUP)
    press(page, "Trace", "Trace")
    expect(page.locator(".dead_lettered")).to_have_count(3)
    follow(page, ODD_NAME_SHOWN)
    follow(page, "Purge…", "Purge this queue?")
    assert len(qmesh_broker.queue_messages(ODD_NAME)) == 3
    press(page, "Purge the queue", "Purged 3 messages")
    assert qmesh_broker.queue_messages(ODD_NAME) == []

    channel.basic_consume(ODD_NAME, print, consumer_tag=MARKUP)
    follow(page, "Back to the queue", ODD_NAME_SHOWN)
    page.get_by_role("row", name="guest").get_by_role("link").click()
    check(page, "Connections")
    expect(page.locator("tbody")).to_contain_text(MARKUP)
    for direction in ("Received", "Sent"):
        expect(page.locator(f"[data-label={direction}]")).to_have_text(re.compile(r"^[1-9].* (bytes|kB)$"))


def test_topics_groups_and_delayed_messages(page, qmesh_broker):
    url = qmesh_broker.rocketmq_url
    with Producer(url) as producer:
        producer.send(Message("orders", "first"))
        with PullConsumer(url, group="billing", topics={"orders": "*"}) as consumer:
            assert consumer.poll(timeout=PATIENCE)
            consumer.commit()
        producer.send(Message("orders", MARKUP))
        producer.send(Message("orders", "tomorrow", delay=86400))

    page.goto("/groups")
    check(page, "Groups")
    expect(page.locator("[data-label=Lag]")).to_have_text("1")
    follow(page, "billing")
    follow(page, "Topics")
    follow(page, "orders")
    follow(page, "Browse messages", "Messages")
    expect(page.locator("pre", has_text=MARKUP)).to_be_visible()

    follow(page, "Delayed")
    page.get_by_text("Cancel…").click()
    assert len(qmesh_broker.delayed_messages()) == 1
    press(page, "Cancel this message", "Cancelled message " + page.locator("article h2").inner_text())
    assert qmesh_broker.delayed_messages() == []


@pytest.mark.qmesh(admin_user="ann", admin_password=PASSWORD)
def test_logging_in_and_out(page):
    page.goto("/disk")
    check(page, "Log in")
    page.get_by_label("User").fill("ann")
    page.get_by_label("Password").fill("mistyped")
    press(page, "Log in", "Log in")
    expect(page.get_by_role("alert")).to_contain_text("wrong user name or password")
    page.get_by_label("Password").fill(PASSWORD)
    press(page, "Log in", "Disk")
    [cookie] = page.context.cookies()
    assert (cookie["httpOnly"], cookie["sameSite"]) == (True, "Strict")

    press(page, "Log out", "Log in")
    assert page.context.cookies() == []
    page.context.add_cookies([cookie])
    assert page.goto("/disk").status == 401


def test_the_wheel_holds_the_templates_and_styles(tmp_path):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, CHECKOUT)
    [wheel] = tmp_path.glob("*.whl")
    console = CHECKOUT / "qmesh" / "admin" / "console"
    files = {
        path.relative_to(CHECKOUT).as_posix() for path in [*console.glob("templates/*"), *console.glob("static/*")]
    }
    assert {"qmesh/admin/console/static/console.css", "qmesh/admin/console/templates/base.html"} <= files
    with zipfile.ZipFile(wheel) as archive:
        assert files <= set(archive.namelist())
