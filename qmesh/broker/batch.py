"""Stores the messages of one read together, which costs much less than storing each by itself."""

from qmesh.broker.context import Context
from qmesh.broker.message import Message
from qmesh.broker.queues.queue import Queue
from qmesh.broker.routing.router import Route


class Batch:
    """Inside `with`, a virtual host gathers here what is published along plain routes. It is stored at the end.

    Each queue gets its messages in the order of publishing. Ask for `when_synced` only after the block.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self.is_open = False
        self.runs: dict[Route, list[Message]] = {}
        self._queues: set[Queue] = set()

    def __enter__(self) -> None:
        self.is_open = True

    def __exit__(self, *_: object) -> None:
        self.is_open = False
        self.flush()

    def start_run(self, route: Route) -> list[Message]:
        if not self._queues.isdisjoint(route.queues):  # two runs into one queue would lose its order
            self.flush()
        self._queues.update(route.queues)
        run = self.runs[route] = []
        return run

    def flush(self) -> None:
        if not self.runs:
            return
        runs, self.runs = self.runs, {}
        self._queues.clear()
        context = self._context
        now_ms = context.scheduler.now_ms()
        for route, messages in runs.items():
            context.store.append_all(route.streams, messages, now_ms)
            context.traffic.published += len(messages)
            for backlog in route.backlogs:
                backlog.push(messages)
