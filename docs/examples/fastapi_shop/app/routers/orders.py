from fastapi import APIRouter, HTTPException
from pydantic import BaseModel
from sqlalchemy import select, update

from app.database import Session
from app.events import OrderPaid, OrderPlaced, outbox
from app.models import HistoryEntry, Order

router = APIRouter(prefix="/orders")


class NewOrder(BaseModel):
    email: str
    item: str


@router.post("", status_code=201)
async def place(new: NewOrder, session: Session) -> dict[str, int]:
    session.add(order := Order(email=new.email, item=new.item))
    await session.flush()
    await outbox.publish_async(session, OrderPlaced(order_id=order.id))
    await session.commit()
    return {"id": order.id}


@router.post("/{order_id}/payment", status_code=204)
async def pay(order_id: int, session: Session) -> None:
    mark_paid = update(Order).where(Order.id == order_id, ~Order.paid).values(paid=True).returning(Order.email)
    if (email := await session.scalar(mark_paid)) is None:
        raise HTTPException(409, "no such order awaits payment")
    await outbox.publish_async(session, OrderPaid(order_id=order_id, email=email))
    await session.commit()


@router.get("/{order_id}/history")
async def history(order_id: int, session: Session) -> list[str]:
    return list(await session.scalars(select(HistoryEntry.what).filter_by(order_id=order_id).order_by(HistoryEntry.id)))
