import asyncio
from unittest.mock import ANY

import pytest
from app import mail
from sqlalchemy.ext.asyncio import AsyncSession


async def place_order(client):
    response = await client.post("/orders", json={"email": "ann@example.com", "item": "teapot"})
    assert response.status_code == 201
    return f"/orders/{response.json()['id']}"


async def test_the_history_follows_the_order(client, bus):
    order = await place_order(client)
    await client.post(f"{order}/payment")
    await bus.drain_async()
    assert (await client.get(f"{order}/history")).json() == ["OrderPlaced", "OrderPaid"]


async def test_paying_twice_sends_one_receipt(client, bus, send_mail):
    order = await place_order(client)
    assert [(await client.post(f"{order}/payment")).status_code for _ in range(2)] == [204, 409]
    await bus.drain_async()
    send_mail.assert_awaited_once_with("ann@example.com", "Order 1 is paid.", idempotency_key=ANY)


async def test_a_payment_that_fails_to_commit_sends_no_receipt(client, bus, send_mail, monkeypatch):
    async def fail(session):
        raise ConnectionError

    order = await place_order(client)
    with monkeypatch.context() as patch, pytest.raises(ConnectionError):
        patch.setattr(AsyncSession, "commit", fail)
        await client.post(f"{order}/payment")
    await bus.drain_async()
    send_mail.assert_not_awaited()


async def test_orders_are_taken_while_the_broker_is_down(client, bus, qmesh_shared_broker):
    qmesh_shared_broker.stop()
    order = await place_order(client)
    qmesh_shared_broker.start()
    await bus.drain_async()
    assert (await client.get(f"{order}/history")).json() == ["OrderPlaced"]


async def test_a_receipt_for_an_unknown_address_is_a_dead_letter(client, bus, send_mail):
    send_mail.side_effect = mail.UnknownAddress
    await client.post(f"{await place_order(client)}/payment")
    await bus.drain_async()
    [letter] = await asyncio.to_thread(bus.dead_letters)
    assert (letter.handler, letter.reason) == ("receipts", "Reject: no mailbox ann@example.com")
