"""Each of the console's actions happens once, whatever a double click, a reload and the Back button send."""

import re
from collections.abc import Callable
from datetime import datetime, timedelta

import attrs
import pika
import pytest
from playwright.sync_api import expect

from qmesh import PullConsumer
from tests.interop.console.tab import PASSWORD
from tests.support.processes import wait_until

ALL = {"configure": ".*", "write": ".*", "read": ".*"}
JOBS, DEAD, ORDERS, SHOP = "/queues/%2F/jobs", "/queues/%2F/dead", "/topics/orders", "/exchanges/%2F/shop"
BINDINGS = "/bindings/%2F/e/shop/q/jobs"
PERMISSION = "/permissions/%2F/bob"
TO_DEAD = {"arguments": {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}}
PAGES = {
    "jobs": "/queue?vhost=%2F&queue=jobs&live=false",
    "shop": "/exchange?vhost=%2F&exchange=shop",
    "orders": "/topic?topic=orders",
    "billing": "/group?group=billing",
    "bob": "/user?user=bob",
    "Dead letters": "/queue/dead-letters?vhost=%2F&queue=dead",
}


def publish(api, count=3):
    for number in range(count):
        api.do("POST", "/exchanges/%2F/amq.default/publish", {"routing_key": "jobs", "payload": str(number)})


def kill(api):
    """Leave three dead letters or more, and nothing in jobs."""
    publish(api)
    api.do("POST", f"{JOBS}/get", {"ackmode": "reject_requeue_false", "count": 100})


def delay(api):
    api.do("POST", f"{ORDERS}/send", {"body": "later", "delay_ms": 10**8})


def reset(api, to="earliest"):
    api.do("POST", "/groups/billing/reset", {"topic": "orders", "to": to})


def send_and_reset(api):
    api.do("POST", f"{ORDERS}/send", {"body": "x"})
    reset(api)


def call(method, path, body=None):
    return lambda api: api.do(method, path, body)


def has(path, **fields):
    return lambda api: (answer := api.ask("GET", path))[0] == 200 and fields.items() <= answer[1].items()


def lacks(path):
    return lambda api: api.ask("GET", path)[0] == 404


def has_message(path, **fields):
    def is_there(api):
        items = api.get(f"{path}/messages")["items"]
        return len(items) == 1 and fields.items() <= items[0].items()

    return is_there


@attrs.frozen
class Action:
    page: str
    link: str
    button: str
    report: str | re.Pattern
    is_done: Callable
    undo: Callable
    """Makes `is_done` false again, so that a second run would show."""
    fields: dict = attrs.Factory(dict)
    prepare: Callable = lambda api: None


BIND, UNBIND = call("POST", BINDINGS, {"routing_key": "k"}), call("DELETE", f"{BINDINGS}/k")
PERMIT = call("PUT", PERMISSION, ALL)
# fmt: off
ACTIONS = {
    "purge": Action(
        "jobs", "Purge…", "Purge the queue", "Purged 3 messages", has(JOBS, messages=0), publish, prepare=publish,
    ),
    "replay all": Action(
        "Dead letters", "Replay all…", "Replay them all", "Replayed 3 dead letters", has(JOBS, messages=3), kill,
        prepare=kill,
    ),
    "replay one": Action(
        "Dead letters", "Replay…", "Replay this letter", "Replayed 1 dead letter", has(JOBS, messages=1), kill,
        prepare=kill,
    ),
    "cancel": Action(
        "Delayed", "Cancel…", "Cancel this message", re.compile(r"Cancelled message #\d+"), has("/delayed", total=0),
        delay, prepare=delay,
    ),
    "declare a queue": Action(
        "Queues", "Declare…", "Declare the queue", "Declared the queue new",
        has("/queues/%2F/new", durable=True, arguments={"x-message-ttl": 60000, "x-queue-type": "quorum"}),
        call("DELETE", "/queues/%2F/new"), {"name": " new ", "type": "quorum", "arguments": "x-message-ttl = 60000\n"},
    ),
    "delete a queue": Action(
        "jobs", "Delete…", "Delete the queue", "Deleted the queue jobs", lacks(JOBS), call("PUT", JOBS),
    ),
    "publish to a queue": Action(
        "jobs", "Publish…", "Publish", "Published the message", has_message(JOBS, body="你好\n+&", headers={"n": 1}),
        call("DELETE", f"{JOBS}/contents"), {"body": "你好\n+&", "headers": "n=1"},
    ),
    "declare an exchange": Action(
        "Exchanges", "Declare…", "Declare the exchange", "Declared the exchange new",
        has("/exchanges/%2F/new", type="topic", durable=False, internal=True), call("DELETE", "/exchanges/%2F/new"),
        {"name": "new", "type": "topic", "durable": False, "internal": True},
    ),
    "delete an exchange": Action(
        "shop", "Delete…", "Delete the exchange", "Deleted the exchange shop", lacks(SHOP), call("PUT", SHOP),
    ),
    "publish to an exchange": Action(
        "shop", "Publish…", "Publish", "Published the message", has_message(JOBS, exchange="shop", routing_key="k"),
        call("DELETE", f"{JOBS}/contents"), {"routing_key": "k"}, BIND,
    ),
    "bind from a queue's page": Action(
        "jobs", "Bind…", "Bind", "Bound jobs to shop", has(f"{BINDINGS}/k"), UNBIND,
        {"exchange": "shop", "routing_key": "k"},
    ),
    "bind an exchange to an exchange": Action(
        "shop", "Bind…", "Bind", "Bound amq.fanout to shop", has("/bindings/%2F/e/shop/e/amq.fanout/k"),
        call("DELETE", "/bindings/%2F/e/shop/e/amq.fanout/k"),
        {"kind": "exchange", "destination": "amq.fanout", "routing_key": "k"},
    ),
    "unbind": Action(
        "shop", "Unbind…", "Unbind", "Unbound jobs from shop", lacks(f"{BINDINGS}/k"), BIND, prepare=BIND,
    ),
    "declare a topic": Action(
        "Topics", "Declare…", "Declare the topic", "Declared the topic new", has("/topics/new", partitions=2),
        call("DELETE", "/topics/new"), {"name": "new", "partitions": "2"},
    ),
    "delete a topic": Action(
        "orders", "Delete…", "Delete the topic", "Deleted the topic orders", lacks(ORDERS), call("PUT", ORDERS),
    ),
    "publish to a topic": Action(
        "orders", "Publish…", "Publish", "Published the message", has_message(ORDERS, body="o-17", routing_key="paid"),
        call("DELETE", f"{ORDERS}/contents"), {"body": "o-17", "tag": "paid"},
    ),
    "reset offsets": Action(
        "billing", "Reset offsets…", "Reset the offsets", "Reset the offsets of billing",
        has("/groups/billing", lag=0), reset, {"to": "latest"}, send_and_reset,
    ),
    "add a user": Action(
        "Users", "Add…", "Add the user", "Added the user cy",
        has("/users/cy", tags=["monitoring"], has_password=True, has_secret_key=False), call("DELETE", "/users/cy"),
        {"name": "cy", "password": PASSWORD, "monitoring": True},
    ),
    "change a user": Action(
        "bob", "Change…", "Change the user", "Changed the user bob",
        has("/users/bob", tags=["policymaker", "management"], has_secret_key=True),
        call("PUT", "/users/bob", {"tags": []}), {"policymaker": True},
    ),
    "delete a user": Action(
        "bob", "Delete…", "Delete the user", "Deleted the user bob", lacks("/users/bob"), call("PUT", "/users/bob"),
    ),
    "set permissions": Action(
        "bob", "Set permissions…", "Set the permissions", "Set the permissions of bob in /",
        has(PERMISSION, configure="", write="^jobs$", read=".*"), PERMIT, {"configure": "", "write": "^jobs$"},
    ),
    "remove permissions": Action(
        "bob", "Remove…", "Remove the permissions", "Removed the permissions of bob in /", lacks(PERMISSION), PERMIT,
        prepare=PERMIT,
    ),
}
# fmt: on


@pytest.fixture(autouse=True)
def _things(api, qmesh_broker):
    for path, body in [(DEAD, None), (JOBS, TO_DEAD), (SHOP, None), (ORDERS, None)]:
        api.do("PUT", path, body)
    api.do("PUT", "/users/bob", {"secret_key": "a secret of bob's", "tags": ["management"]})
    with PullConsumer(qmesh_broker.rocketmq_url, group="billing", topics={"orders": "*"}):
        pass


@pytest.mark.parametrize("name", ACTIONS)
def test_an_action_happens_once(name, tab, api):
    action = ACTIONS[name]
    action.prepare(api)
    tab.open(PAGES.get(action.page) or f"/{action.page.lower()}", action.page)
    tab.main.get_by_text(action.link, exact=True).first.click()
    expect(tab.page.get_by_role("button", name=action.button, exact=True)).to_be_visible()
    tab.check(re.compile("."))
    tab.fill(**action.fields)
    assert not action.is_done(api)

    def undo():
        wait_until(lambda: action.is_done(api), "the first click's effect")
        action.undo(api)
        assert not action.is_done(api)

    tab.press_twice(action.button, action.report, between=undo)
    tab.go_back_and_reload(action.report)
    assert not action.is_done(api)


def test_closing_a_connection_happens_once_and_returns_its_messages(tab, api, connect):
    publish(api)
    stuck, other = connect("stuck"), connect("other")
    stuck.basic_get("jobs")
    tab.open(PAGES["jobs"], "jobs")
    tab.follow("stuck")
    tab.follow("Close…", "Close this connection?")
    expect(tab.main).to_contain_text("1 message in flight")

    def hear_of_it():
        with pytest.raises(pika.exceptions.ConnectionClosedByBroker, match="closed by 'guest'"):
            wait_until(lambda: stuck.connection.process_data_events(0.1), "the close")

    tab.press_twice("Close the connection", "Closed the connection", between=hear_of_it)
    tab.go_back_and_reload("Closed the connection")
    assert other.queue_declare("jobs", passive=True).method.message_count == 3


def test_a_form_that_back_brings_up_asks_anew_with_the_present_count(tab, api):
    publish(api)
    tab.open("/queue/purge?vhost=%2F&queue=jobs", "Purge this queue?")
    tab.press("Purge the queue", "Purged 3 messages")
    publish(api, 2)
    tab.page.go_back()
    expect(tab.main).to_contain_text("has 2 messages ready")
    tab.press("Purge the queue", "Purged 2 messages")


def test_a_refused_form_keeps_what_was_typed_and_a_reload_does_not_try_again(tab, api):
    tab.open("/exchange/bind?vhost=%2F&exchange=shop", "Add a binding")
    tab.fill(destination="late", routing_key='"k"', arguments="a=1\nb=<i>")
    tab.press("Bind", "Add a binding")
    api.do("PUT", "/queues/%2F/late")
    tab.page.reload()
    expect(tab.page.get_by_role("alert")).to_contain_text("No queue 'late'")
    assert api.get(f"{SHOP}/bindings/source") == []
    tab.press("Bind", "Bound late to shop")
    [binding] = api.get(f"{SHOP}/bindings/source")
    assert (binding["routing_key"], binding["arguments"]) == ('"k"', {"a": 1, "b": "<i>"})


def test_a_test_message_can_be_traced_and_one_that_no_queue_takes_says_so(tab):
    tab.open("/queue/publish?vhost=%2F&queue=jobs", "Publish a test message")
    tab.fill(body="y" * 70_000)
    tab.press("Publish", "Request entity too large")
    tab.open("/queue/publish?vhost=%2F&queue=jobs", "Publish a test message")
    tab.press("Publish", "Published the message")
    tab.follow("Trace it", "Trace")
    expect(tab.page.locator(".message-status li")).to_have_text("waiting in queue jobs")
    tab.open("/exchange/publish?vhost=%2F&exchange=shop", "Publish a test message")
    tab.press("Publish", "No queue took the message")


def test_a_group_is_reset_to_a_time_in_the_brokers_zone(tab, api, qmesh_broker):
    send_and_reset(api)
    qmesh_broker.advance(3600)
    api.do("POST", f"{ORDERS}/send", {"body": "y"})
    tab.open("/group/reset?group=billing", "Reset this group's offsets?")
    tab.fill(to="time", time=f"{datetime.now() + timedelta(minutes=30):%Y-%m-%dT%H:%M}")
    tab.press("Reset the offsets", "Reset the offsets of billing")
    assert api.get("/groups/billing")["lag"] == 1


def test_guest_makes_the_first_administrator_and_logs_in_as_that(tab):
    tab.open("/users/add", "Add a user")
    tab.fill(name="ann", password=PASSWORD, administrator=True)
    tab.press("Add the user", "Log in")
    tab.log_in("ann", "Added the user ann")
    tab.follow("Back to the user", "ann")
    tab.follow("Delete…", "Delete this user?")
    tab.press("Delete the user", "Delete this user?")
    expect(tab.page.get_by_role("alert")).to_contain_text("no administrator")
