"""Whether space comes back while a few old messages and a year-long timer stay."""

import contextlib
import time

from benchmarks.store.backlog import YEAR_MS
from benchmarks.store.load import Flow, check
from tests.support.server import QmeshProcess

OLD_COUNT = 200
WATCHED_SECONDS = 30


def space(gib, size, backlog):
    count = int(gib * 2**30) // size
    with QmeshProcess() as broker:
        idle, timer, busy = (Flow(broker, queue, size) for queue in ("idle", "timer", "busy"))
        timer.delay(YEAR_MS)
        timer.run(sent=1)
        if not backlog:
            busy.subscribe()
        peak_mib = 0
        for number in range(1, OLD_COUNT + 1):  # spread out, so that no segment is simply dead
            idle.run(sent=number)
            sent = count * number // OLD_COUNT
            busy.run(sent, received=0 if backlog else sent)
            peak_mib = max(peak_mib, folder_mib(broker.data))
        if backlog:
            busy.subscribe()
            busy.run(received=count)

        figures = {"peak folder MiB": peak_mib, "folder MiB when all is settled": folder_mib(broker.data)}
        for seconds in range(10, WATCHED_SECONDS + 1, 10):
            time.sleep(10)
            figures[f"folder MiB {seconds} s later"] = folder_mib(broker.data)

        broker.kill()
        broker.start()
        idle.reconnect()
        idle.subscribe()
        idle.run(received=OLD_COUNT)
        check(Flow(broker, "busy", size).waiting_count() == 0, "settled messages came back")
        return figures


def folder_mib(folder):
    size = 0
    for path in folder.glob("*/*"):
        with contextlib.suppress(FileNotFoundError):
            size += path.stat().st_blocks * 512
    return size / 2**20
