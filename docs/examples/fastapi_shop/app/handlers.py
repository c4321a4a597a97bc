from sqlalchemy import exists, select

from app import mail
from app.database import new_session
from app.events import OrderEvent, OrderPaid, OrderPlaced, bus
from app.models import HistoryEntry
from qmesh.events import Reject, current_event


@bus.handler(OrderPlaced, OrderPaid, name="history", ordered=True)
async def record_history(change: OrderEvent) -> None:
    event = current_event()
    async with new_session.begin() as session:
        # An event can arrive twice, and its id tells.
        if not await session.scalar(select(exists().where(HistoryEntry.event_id == event.id))):
            session.add(HistoryEntry(event_id=event.id, order_id=change.order_id, what=event.type))


@bus.handler(OrderPaid, name="receipts")
async def send_receipt(paid: OrderPaid) -> None:
    try:
        await mail.send(paid.email, f"Order {paid.order_id} is paid.", idempotency_key=current_event().id)
    except mail.UnknownAddress:
        raise Reject(f"no mailbox {paid.email}") from None
