"""The outbox for Django. Add this package to `INSTALLED_APPS`, and run `migrate`."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from django.db import DEFAULT_DB_ALIAS, connections, transaction

from qmesh.events.bus import EventBus
from qmesh.events.event import Key
from qmesh.events.outbox.relay import BATCH_ROWS, LIMIT_IDLE_TRANSACTION, Batch, Relay, Store
from qmesh.events.outbox.rows import Row, new_row


class Outbox:
    """Publishes to `bus` through a table in the database `using`. The bus relays its events while it is started."""

    def __init__(self, bus: EventBus, *, using: str = DEFAULT_DB_ALIAS) -> None:
        self._using = using
        self._relay = _Relay(bus.name, bus.store, using)
        bus.add_relay(self._relay)

    def publish(
        self,
        event: object,
        *,
        delay: float | timedelta = 0,
        key: Key | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> str:
        """Like `EventBus.publish`, but as a part of the current transaction."""
        event_id, columns = new_row(self._relay.bus, event, delay, key, headers)
        _events(self._using).create(**columns)
        if connections[self._using].in_atomic_block:
            transaction.on_commit(self._relay.wake, self._using)
        else:
            self._relay.wake()
        return event_id


def _events(using: str) -> Any:
    from qmesh.events.outbox.django.models import OutboxEvent  # Django imports this package before models may load.

    return OutboxEvent.objects.using(using)


class _Relay(Relay):
    def __init__(self, bus: str, store: Store, using: str) -> None:
        super().__init__(bus, store)
        self._using = using

    def _move(self, batch: Batch) -> None:
        connection, events = connections[self._using], _events(self._using)
        oldest = events.filter(bus=self.bus).order_by("id").values_list(*Row._fields)

        def send_and_delete(rows: Any) -> None:
            if stored := batch.send([Row(*row) for row in rows[:BATCH_ROWS]]):
                events.filter(id__in=stored).delete()

        # Inside the caller's transaction this would send uncommitted events. `durable` refuses all but a TestCase's.
        if is_in_test := connection.in_atomic_block:
            with transaction.atomic(self._using, durable=True):
                pass
        if connection.vendor == "sqlite":
            with connection.cursor() as cursor:
                _, _, path = cursor.execute("PRAGMA database_list").fetchall()[0]
            with self._lock_beside(path):
                send_and_delete(oldest)
            return
        with transaction.atomic(self._using), connection.cursor() as cursor:
            if connection.vendor == "postgresql" and not is_in_test:
                cursor.execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
                cursor.execute(LIMIT_IDLE_TRANSACTION)
            send_and_delete(oldest.select_for_update())

    def _disconnect(self) -> None:
        connections[self._using].close()
