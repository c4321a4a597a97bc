from pydantic import BaseModel

from app import config
from app.database import Base, engine
from qmesh.events import EventBus
from qmesh.events.outbox.sqlalchemy import Outbox

bus = EventBus(config.BUS_URL, name="shop")
outbox = Outbox(bus, engine, Base.metadata)


class OrderEvent(BaseModel):
    order_id: int

    @property
    def event_key(self) -> int:
        return self.order_id


class OrderPlaced(OrderEvent):
    pass


class OrderPaid(OrderEvent):
    email: str
