"""Memory with a long backlog, and the time to come back from `kill -9` with it."""

import random
import time

from benchmarks.store.load import WINDOW, Flow, check
from qmesh.broker import FileDisk
from qmesh.broker.repair import verify
from tests.support.server import QmeshProcess

HOUR_MS = 3_600_000
YEAR_MS = 365 * 24 * HOUR_MS
DRAINED_MAX = 1_000_000


def queued(count, size):
    with QmeshProcess() as broker:
        flow = Flow(broker, "backlog", size)
        flow.run(sent=count)
        figures = {"peak MiB while filling": flow.peak_mib}

        broker.kill()
        started = time.perf_counter()
        broker.start()
        flow.reconnect()
        check(flow.waiting_count() == count, "the restart lost or gained messages")
        flow.subscribe()
        flow.peak_mib = 0
        flow.run(received=1)
        figures |= _restart_figures("the first delivery", broker, started)

        flow.run(received=min(count, DRAINED_MAX))
        return figures | {"peak MiB while draining": flow.peak_mib}


def timers(count, size):
    delays = random.Random(0)
    with QmeshProcess() as broker:
        flow = Flow(broker, "far", size)
        while flow.publisher.sent < count:
            flow.delay(delays.randint(HOUR_MS, YEAR_MS))
            flow.run(sent=min(flow.publisher.sent + WINDOW, count))
        figures = {"peak MiB while filling": flow.peak_mib}

        broker.kill()
        started = time.perf_counter()
        broker.start()
        for queue, what in [("now", "a message is delivered"), ("soon", "a 1 ms delay is delivered")]:
            flow = Flow(broker, queue, size)
            if queue == "soon":
                flow.delay(1)
            flow.subscribe()
            flow.run(sent=1, received=1)
            figures |= _restart_figures(what, broker, started)
        figures["MiB after the restart"] = flow.peak_mib

        broker.stop()
        report = verify(FileDisk(broker.data))
        check(not report.damage and count <= report.message_count <= count + 2, f"the store isn't whole: {report}")
        return figures


def _restart_figures(what, broker, started):
    return {
        f"seconds from restart until {what}": time.perf_counter() - started,
        f"CPU seconds from restart until {what}": broker.cpu_seconds(),
    }
