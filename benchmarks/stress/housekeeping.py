"""How long checkpoints, compaction and the cache's sweeps hold up a client, beside many queues with a backlog."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks import amqp_load
from benchmarks.amqp_load import Connection, Publisher, method
from benchmarks.measure import Bar, Result, wait_until_quiet
from benchmarks.pauses import PAUSE_MS_MAX, TimedQmesh, read_pauses
from benchmarks.stress.backlog import batches_of, publish_in_turn, work
from tests.support.processes import wait_until

BULK = "bulk"
BULK_BYTES = 64 * 1024
ASK_SECONDS = 0.005
COMPACTION_SECONDS_MAX = 120


def housekeeping(count, depth):
    """A bystander's longest wait, while each queue keeps a message in every segment and the rest is freed."""
    names, filler, table = [f"queue-{number}" for number in range(count)], amqp_load.new_filler(100), {}
    with TimedQmesh() as server:
        publisher = Publisher(server.amqp_port).prepare("", filler)
        bulk = Publisher(server.amqp_port).prepare(BULK, amqp_load.new_filler(BULK_BYTES))
        for batch in batches_of([BULK, *names]):
            publisher.call(*map(amqp_load.declare_queue, batch))

        with bystander(server, table, "filling"):
            for _ in range(depth):
                publish_in_turn(publisher, batches_of([("", name) for name in names]))
                newest = max(_segments(server))
                while max(_segments(server)) == newest:
                    amqp_load.pump([bulk], [], bulk.sent + 64, 16, receive=0)
        with bystander(server, table, "compacting"):
            publisher.call(amqp_load.delete_queue(BULK))
            packed_bytes_max = 2**25 + count * depth * 300
            wait_until(lambda: _log_bytes(server) < packed_bytes_max, "compaction", COMPACTION_SECONDS_MAX)
            wait_until_quiet(server.pid)
        with bystander(server, table, "draining"):
            work(server.amqp_port, names, depth, filler)

    own_ms, all_ms = (max(row[name] for row in table.values()) for name in ("without_collector_ms", "longest_ms"))
    bars = [
        Bar("Longest wait for housekeeping, ms", own_ms, at_most=PAUSE_MS_MAX),
        Bar("Longest wait with Python's garbage collector, ms", all_ms),
    ]
    return Result("housekeeping", f"beside {count:,} queues of {depth} messages", table, bars)


def _segments(server):
    return (server.data / "log").glob("*.log")


def _log_bytes(server):
    size = 0
    for path in _segments(server):
        with contextlib.suppress(FileNotFoundError):
            size += path.stat().st_size
    return size


@contextlib.contextmanager
def bystander(server, table, step):
    """It asks for something that needs no sync, so that it times the loop and not the disk."""
    done, waits = threading.Event(), []

    def ask():
        with contextlib.closing(Connection(server.amqp_port)) as connection:
            while not done.wait(ASK_SECONDS):
                start = time.perf_counter()
                connection.call(method(60, 10, bytes(7)))
                waits.append((start, time.perf_counter()))

    cpu_seconds = server.cpu_seconds()
    with ThreadPoolExecutor() as threads:
        asking = threads.submit(ask)
        try:
            yield
        finally:
            done.set()
    asking.result()
    with (server.folder / "pauses").open() as log:
        full = [(start, end) for generation, start, end in read_pauses(log) if generation == 2]
    table[step] = {
        "longest_ms": max(end - start for start, end in waits) * 1000,
        "without_collector_ms": max(_seconds_outside(full, *wait) for wait in waits) * 1000,
        "cpu_s": server.cpu_seconds() - cpu_seconds,
        "mib": server.private_mib(),
    }


def _seconds_outside(pauses, start, end):
    return end - start - sum(max(min(end, last) - max(start, first), 0) for first, last in pauses)
