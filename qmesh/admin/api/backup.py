"""Disk usage, and backups."""

import heapq
from collections.abc import AsyncGenerator
from contextlib import closing
from itertools import islice
from operator import attrgetter

from qmesh.admin import authorization
from qmesh.admin.call import Call
from qmesh.admin.inspecting import paging_of
from qmesh.admin.node import SLICE_ITEMS
from qmesh.admin.replies import Reply
from qmesh.admin.routing import Routes
from qmesh.broker.disk_usage import DiskUsage
from qmesh.broker.inspection import Backup

routes = Routes()


@routes.get("/api/disk", requires=authorization.monitoring)
async def disk(call: Call) -> object:
    broker, limit = call.broker, paging_of(call).limit
    usages, largest, held_bytes = broker.disk_usage(), list[DiskUsage](), 0
    while some := list(islice(usages, SLICE_ITEMS)):
        held_bytes += sum(each.bytes for each in some)
        largest = heapq.nlargest(limit, largest + [each for each in some if each.bytes], key=attrgetter("bytes"))
        await call.node.yield_to_loop()
    return {
        "free_bytes": broker.store.free_bytes,
        "reserve_bytes": broker.store.reserve_bytes,
        "held_bytes": held_bytes,
        "refusal": broker.alarm.blocked_reason,
        "items": largest,
    }


@routes.get("/api/backup", requires=authorization.administrator, is_logged=True)
def back_up(call: Call) -> Reply:
    headers = {"Content-Disposition": 'attachment; filename="qmesh-backup.tar"'}

    async def pieces() -> AsyncGenerator[bytes, None]:
        call.node.check_disk()
        with closing(Backup(call.broker)) as backup:
            headers["Content-Length"] = str(await backup.open())  # headers go out with the first piece
            while piece := await backup.read():
                yield piece
                authorization.administrator(call)

    return Reply(pieces(), "application/x-tar", headers=headers)
