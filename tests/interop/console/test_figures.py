"""The console's figures, lists and traces say what is so."""

import re

import pika
import pytest
from playwright.sync_api import expect

from qmesh import Message, Producer, PullConsumer, PushConsumer
from qmesh.client import Reject
from qmesh.events import Event, EventBus
from tests.interop.console.tab import PASSWORD, PHONE
from tests.support.processes import PATIENCE, wait_until

JOBS = "/queue?vhost=%2F&queue=jobs"
BROKEN_WORDS = """() => {
    const broken = [], texts = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT);
    while (texts.nextNode()) {
        for (const word of texts.currentNode.data.matchAll(/1,234,567|billing_service/g)) {
            const range = new Range();
            range.setStart(texts.currentNode, word.index);
            range.setEnd(texts.currentNode, word.index + word[0].length);
            const lines = range.getClientRects(), cell = texts.currentNode.parentElement.closest("td, .tiles > div");
            const spills = cell && lines[0].right > cell.getBoundingClientRect().right + 1;
            if (lines.length > 1 || spills) broken.push(word[0]);
        }
    }
    return broken;
}"""


def dead_letters_to(queue, **more):
    return {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": queue, **more}


def fill(channel, queue, bodies, **properties):
    channel.queue_declare(queue, passive=queue == "work")
    for body in bodies:
        channel.basic_publish("", queue, body, pika.BasicProperties(**properties))


def take(channel, queue):
    return channel.basic_get(queue)[0].delivery_tag


def test_whoever_holds_messages_is_named_with_their_ages(tab, connect, qmesh_broker):
    getter = connect("the getter")
    fill(getter, "jobs", ["x"] * 14)
    qmesh_broker.advance(600)
    for name, prefetch in ("stuck worker", 10), ("worker 2", 1), ("worker 3", 1):
        worker = connect(name)
        worker.basic_qos(prefetch_count=prefetch)
        worker.basic_consume("jobs", print, consumer_tag=f"tag of {name}")
    take(getter, "jobs")
    qmesh_broker.advance(3600)

    tab.open(JOBS, "jobs")
    assert tab.names()[:4] == ["stuck worker", "worker 2", "worker 3", "the getter"]
    assert (tab.column("Prefetch")[:3], tab.column("In flight")) == (["10", "1", "1"], ["10", "1", "1", "1"])
    assert (tab.tile("Oldest ready"), tab.tile("Oldest in flight")) == ("1 h 10 min", "1 h")
    tab.follow("stuck worker")
    assert (tab.tile("In flight"), tab.column("Consumer")) == ("10", ["tag of stuck worker"])
    assert tab.column("Prefetch") == tab.column("In flight") == ["10", "10"]  # of its channel and of its consumer
    tab.follow("Connections")
    tab.follow("In flight", "Connections")
    assert (tab.names()[0], tab.column("In flight")) == ("stuck worker", ["10", "1", "1", "1"])
    tab.follow("Queues")
    assert (tab.column("Oldest ready"), tab.column("Oldest in flight")) == (["1 h 10 min"], ["1 h"])


def test_the_charts_show_an_incident_that_nobody_watched(tab, channel, qmesh_broker):
    def peak():
        points = tab.page.get_by_role("img", name="Backlog").locator("polyline").first.get_attribute("points")
        return max(100 - float(point.split(",")[1]) for point in points.split())

    fill(channel, "jobs", ["x"] * 40)
    for _ in range(3):  # The test broker takes one sample for each step of its clock.
        qmesh_broker.advance(60)
    channel.queue_purge("jobs")
    qmesh_broker.advance(10)
    for seconds, path, title, span in (1800, JOBS, "jobs", "1 h"), (7200, "/", "Overview", "1 d"):
        qmesh_broker.advance(seconds)
        tab.open(path, title)
        assert peak() == 0
        tab.follow(span, title)
        assert peak() == 100


def test_sizes_are_true_after_part_of_a_queue_is_consumed(tab, channel):
    fill(channel, "small.left", ["x" * 500_000] * 4 + ["x"] * 20)
    fill(channel, "large.left", ["x"] * 20 + ["x" * 500_000])
    for queue, count in ("small.left", 4), ("large.left", 20):
        for _ in range(count):
            channel.basic_get(queue, auto_ack=True)
    tab.open("/disk", "Disk")
    assert tab.names() == ["large.left", "small.left"]
    assert re.fullmatch(r"500\.\d kB \d\.\d kB", " ".join(tab.column("Size")))


def test_twins_have_their_own_fates_and_their_letter_outlasts_its_queue(tab, channel):
    channel.queue_declare("dead")
    channel.queue_declare("work", arguments=dead_letters_to("dead"))
    fill(channel, "work", ["same"] * 2)
    channel.basic_reject(take(channel, "work"), requeue=False)
    channel.basic_ack(take(channel, "work"))
    channel.queue_declare("dead", passive=True)
    letter, second, first = tab.trace("work")
    assert letter.startswith("waiting in queue dead Died in queue work: rejected")
    assert (first, second) == ("dead lettered in queue work", "settled in queue work")

    channel.queue_delete("work")
    tab.follow("Dead letters")
    assert (tab.names(), tab.column("Messages")) == (["dead"], ["1"])


def test_trace_says_cancelled_and_filtered_out_and_takes_a_pasted_id(tab, qmesh_broker):
    url = qmesh_broker.rocketmq_url
    with Producer(url) as producer:
        later = producer.send(Message("orders", "later", delay=86400))
        passed, _ = (producer.send(Message("orders", tag, tag=tag), order_key="k") for tag in ("new", "paid"))
    with PullConsumer(url, group="billing", topics={"orders": "paid"}) as consumer:
        assert [each.body for each in consumer.poll(timeout=PATIENCE)] == [b"paid"]
        consumer.commit()
    tab.open("/delayed", "Delayed")
    tab.page.get_by_text("Cancel…").click()
    tab.press("Cancel this message", re.compile("Cancelled"))
    [fate] = tab.trace(later.message_id)
    assert fate.startswith("cancelled in topic orders")
    assert tab.trace(f"  {passed.message_id} ") == ["kept in topic orders filtered out for group billing"]


def test_a_message_that_is_being_retried_is_no_dead_letter(tab, channel, qmesh_broker):
    channel.queue_declare("parked")
    channel.queue_declare("retry", arguments=dead_letters_to("work", **{"x-message-ttl": 600_000}))
    channel.queue_declare("work", arguments=dead_letters_to("retry"))
    fill(channel, "work", ["back again", "given up", "waiting for its retry"])
    for _ in range(2):
        channel.basic_reject(take(channel, "work"), requeue=False)
    last = take(channel, "work")
    qmesh_broker.advance(601)
    channel.basic_reject(last, requeue=False)
    again = take(channel, "work")
    _, properties, body = channel.basic_get("work", auto_ack=True)
    channel.basic_publish("", "parked", body, properties)
    channel.basic_reject(again, requeue=True)

    tab.open("/dead-letters", "Dead letters")
    assert (tab.names(), tab.column("Messages")) == (["parked"], ["1"])
    for queue in "work", "retry":
        assert len(qmesh_broker.queue_messages(queue)) == 1
        tab.open(f"/queue/dead-letters?vhost=%2F&queue={queue}", "Dead letters")
        assert (tab.bodies(), tab.offers()) == ([], [])


def test_a_groups_letters_give_their_reason_and_a_replay_leaves_no_false_lag(tab, api, qmesh_broker):
    def refuse(message):
        raise Reject("card number is invalid")

    url = qmesh_broker.rocketmq_url
    with Producer(url) as producer:
        for number in range(3):
            producer.send(Message("orders", str(number)))
    with PushConsumer(url, group="billing", topics={"orders": "*"}, handler=refuse):
        wait_until(lambda: api.ask("GET", "/topics/%25DLQ%25billing")[1].get("messages") == 3, "the dead letters")
    with PullConsumer(url, group="audit", topics={"%DLQ%billing": "*"}):
        pass
    api.do("POST", "/groups/audit/reset", {"topic": "%DLQ%billing", "to": "earliest"})

    tab.open("/group?group=billing", "billing")
    tab.follow("See its dead letters", "Dead letters")
    expect(tab.page.get_by_text("card number is invalid").locator("visible=true")).to_have_count(3)
    tab.page.get_by_text("Replay…").nth(1).click()
    tab.press("Replay this letter", "Replayed 1 dead letter")
    tab.open("/group?group=audit", "audit")
    assert (tab.tile("Lag"), tab.column("Lag")) == ("2", ["2"])


def test_an_event_handlers_letter_gives_its_reason_and_is_replayed_once(tab, qmesh_broker):
    runs = []

    def charge(event):
        runs.append(event)
        if len(runs) == 1:
            raise Reject("card number is invalid")

    bus = EventBus(qmesh_broker.rocketmq_url, name="shop")
    bus.handler("order", name="charge")(charge)
    with bus:
        bus.publish(Event("order"))
        bus.drain(PATIENCE)
        tab.open("/dead-letters", "Dead letters")
        tab.follow("charge", "Dead letters")
        expect(tab.page.locator(".message-status > p")).to_contain_text("card number is invalid")
        tab.page.get_by_text("Traceback", exact=True).click()
        assert "in charge\n" in tab.page.locator(".traceback pre").inner_text()
        tab.check("Dead letters")
        tab.page.get_by_text("Replay all…").click()
        tab.press_twice("Replay them all", "Replayed 1 dead letter", between=lambda: None)
        tab.go_back_and_reload("Replayed 1 dead letter")
        bus.drain(PATIENCE)
    assert len(runs) == 2


def test_a_filter_matches_what_the_list_shows(tab, api, connect):
    connect("Billing worker"), connect("mailer")
    api.do("PUT", "/vhosts/staging")
    api.do("PUT", "/queues/staging/theirs")
    api.do("PUT", "/queues/%2F/ours")
    tab.open("/connections", "Connections")
    address = tab.page.get_by_role("row", name="mailer").locator(".faint .name").inner_text()
    for text, name in (" billing work", "Billing worker"), (address, "mailer"):
        tab.search(text)
        assert tab.names() == [name]
    tab.follow("Queues")
    tab.search("staging")
    assert tab.names() == ["theirs"]


@pytest.mark.parametrize(
    ("tags", "patterns", "queues", "offered"),
    [
        ([], {"configure": "^mine", "write": "^mine", "read": "^mine"}, [], ["Declare…"]),
        ([], {"configure": "", "write": "", "read": ".*"}, ["dead", "work"], ["Purge…"]),
        (["monitoring"], None, ["dead", "work"], []),
    ],
    ids=["limited", "read-only", "monitor"],
)
def test_a_user_is_told_of_its_limits_and_offered_only_what_it_may_do(
    tab, api, channel, tags, patterns, queues, offered
):
    channel.queue_declare("dead")
    channel.queue_declare("work", arguments=dead_letters_to("dead"))
    channel.queue_bind("work", "amq.direct")
    fill(channel, "work", ["x"])
    channel.basic_reject(take(channel, "work"), requeue=False)
    api.do("PUT", "/topics/orders")
    api.do("POST", "/topics/orders/send", {"body": "x", "delay_ms": 10**8})
    api.do("PUT", "/users/ann", {"password": PASSWORD, "tags": tags})
    if patterns:
        api.do("PUT", "/permissions/%2F/ann", patterns)
    tab.open("/login", "Log in")
    tab.log_in("ann", "Overview")

    tab.follow("Queues")
    assert tab.names() == queues
    for name in "Trace", "Delayed", *([] if tags else ["Queues", "Exchanges", "Topics", "Connections"]):
        tab.follow(name)
        expect(tab.page.get_by_role("note")).to_contain_text("This view is limited")
        assert not re.search("No queues yet|No client is connected|No topics yet|No message is", tab.main.inner_text())

    # No link that it can reach leads to a refusal.
    seen, unseen, offers = set(), {"/"}, set()
    while unseen:
        seen.add(path := unseen.pop())
        assert tab.page.goto(path + ("?live=false" if path == "/" else "&live=false" * ("?" in path))).ok, path
        offers.update(tab.offers())
        links = tab.page.locator("a[href^='/']").evaluate_all("links => links.map(link => link.getAttribute('href'))")
        unseen |= {link for link in links if not re.search(r"live=|sort=|/body|exchange=amq\.(?!direct)", link)} - seen
    assert sorted(offers) == offered


def test_any_body_is_readable_and_can_be_had_whole(tab, channel):
    chinese, emoji = "你好\u3000世界", "👩\u200d👩\u200d👧 🏳️\u200d🌈"
    long, huge = "长" * 2400, bytes(range(256)) * 1000
    fill(channel, "jobs", [chinese, emoji, long, huge])
    tab.open("/queue/messages?vhost=%2F&queue=jobs", "Messages")
    assert tab.bodies()[:2] == [chinese, emoji]
    with tab.page.expect_download() as download:
        tab.page.get_by_role("link", name="Download").last.click()
    assert download.value.path().read_bytes() == huge
    tab.follow("Show more", "Message")
    assert tab.bodies() == [long]


def test_messages_are_paged_both_ways_and_a_partition_shows_only_its_own(tab, api, channel):
    numbers = [str(number) for number in range(65)]
    fill(channel, "jobs", numbers)
    tab.open("/queue/messages?vhost=%2F&queue=jobs", "Messages")
    steps = [("Next", numbers[20:40]), ("Last page", numbers[45:]), ("Previous", numbers[25:45])]
    for link, bodies in [*steps, ("First page", numbers[:20]), ("Newest", numbers[:44:-1])]:
        tab.follow(link, "Messages")
        assert tab.bodies() == bodies, link

    api.do("PUT", "/topics/orders", {"partitions": 2})
    for partition in 0, 1:
        api.do("POST", "/topics/orders/send", {"body": f"in {partition}", "partition": partition})
    tab.open("/topic?topic=orders", "orders")
    tab.follow("Partition 0", "Messages")
    assert tab.bodies() == ["in 0"]


@pytest.mark.qmesh(admin_user="billing_service", admin_password=PASSWORD)
def test_numbers_and_user_names_never_break(tab, qmesh_broker):
    parameters = pika.URLParameters(qmesh_broker.amqp_url)
    parameters.credentials = pika.PlainCredentials("billing_service", PASSWORD)
    parameters.client_properties = {"connection_name": (name := "c" * 100)}
    with pika.BlockingConnection(parameters) as connection:
        channel = connection.channel()
        fill(channel, "jobs", ["x"])
        channel.basic_consume("jobs", print, consumer_tag="t" * 100)
        tab.open("/login", "Log in")
        tab.log_in("billing_service", "Overview")
        for link in "Queues", "jobs", name, "Connections", "Disk", "Overview":
            tab.follow(link)
            counts = tab.page.locator("td.figure, .tiles dd, .legend b")
            counts.evaluate_all("counts => counts.forEach(count => count.textContent = '1,234,567')")
            for width in 1280, 980, 720, PHONE["width"]:
                tab.page.set_viewport_size(PHONE | {"width": width})
                assert tab.page.evaluate(BROKEN_WORDS) == [], (link, width)
                tab.check(link)
