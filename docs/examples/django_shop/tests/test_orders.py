import json
from datetime import timedelta
from unittest import mock

import pytest
from orders.models import Order


@pytest.fixture
def place_order(client, broker):
    return lambda: Order.objects.get(id=client.post("/orders/", {"email": "ada@example.com"}).json()["id"])


def test_an_order_is_confirmed_by_mail(place_order, broker, mailoutbox):
    order = place_order()

    broker.wait_until(lambda: mailoutbox)
    assert [(mail.subject, mail.to) for mail in mailoutbox] == [(f"Order {order.id}", ["ada@example.com"])]


def test_the_mail_is_tried_every_ten_minutes_and_then_given_up(place_order, broker):
    with mock.patch("orders.tasks.send_mail", side_effect=ConnectionError) as send_mail:
        place_order()

        broker.advance(timedelta(minutes=15))
        assert send_mail.call_count == 2

        broker.advance(timedelta(hours=5))
        assert send_mail.call_count == 4


def test_an_unpaid_order_is_cancelled_after_a_day(place_order, broker):
    order = place_order()

    broker.advance(timedelta(hours=23))
    order.refresh_from_db()
    assert order.status == "placed"

    broker.advance(timedelta(hours=1))
    order.refresh_from_db()
    assert order.status == "cancelled"


def test_a_paid_order_stays(place_order, broker, client):
    order = place_order()
    client.post(f"/orders/{order.id}/pay/")

    broker.advance(timedelta(days=2))
    order.refresh_from_db()
    assert order.status == "paid"


def test_the_warehouse_is_told_once(place_order, broker):
    order = place_order()

    assert [json.loads(message.body) for message in broker.queue_messages("warehouse")] == [{"order": order.id}]


def test_what_the_warehouse_leaves_for_an_hour_is_set_aside(place_order, broker):
    place_order()

    broker.advance(timedelta(hours=1))
    assert len(broker.queue_messages("warehouse.late")) == 1


def test_a_countdown_outlasts_a_restart_of_the_broker(place_order, broker):
    order = place_order()
    broker.advance(timedelta(hours=12))

    broker.restart()

    broker.advance(timedelta(hours=12))
    order.refresh_from_db()
    assert order.status == "cancelled"
