"""A really full disk: a small file system of its own, which takes root to mount."""

import errno
import select
import shutil
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

from benchmarks.store.load import WINDOW, Flow, check
from qmesh.broker import FileDisk
from qmesh.broker.repair import verify
from tests.support.processes import run
from tests.support.server import QmeshProcess

SIZE = 1024
STOPPED, RESUMED = "Publishers are stopped", "Publishers may go on"


def full(mib, file_system):
    figures = {}
    for scenario in (_filled_by_the_broker, _filled_by_another, _restarted_when_full, _kept_full_by_another):
        with _mounted(mib, file_system) as folder, QmeshProcess(f"--data={folder / 'data'}") as broker:
            results = scenario(broker, Flow(broker, "hoard", SIZE), folder)
            broker.stop()
            check(not verify(FileDisk(folder / "data")).damage, "the store is damaged")
        figures |= {f"{scenario.__name__.strip('_').replace('_', ' ')}: {name}": x for name, x in results.items()}
    return figures


def _filled_by_the_broker(broker, flow, folder):
    _publish_until_stopped(broker, flow, folder)
    check("queue 'hoard'" in broker.log, "the log doesn't name the queue that holds the space")
    return _drain_and_resume(broker, flow, folder)


def _filled_by_another(broker, flow, folder):
    """It keeps what it took, so the room to go on must come from draining."""
    _publish_half(flow, folder)
    _fill(folder)
    _publish_until_stopped(broker, flow, folder)
    return _drain_and_resume(broker, flow, folder)


def _restarted_when_full(broker, flow, folder):
    _publish_half(flow, folder)
    broker.kill()
    _fill(folder)
    broker.start()
    flow.reconnect()
    _publish_until_stopped(broker, flow, folder)
    return _drain_and_resume(broker, flow, folder)


def _kept_full_by_another(broker, flow, folder):
    """It takes every block that comes free until the queue is drained, and then gives them all back."""
    _publish_half(flow, folder)
    drained = threading.Event()

    def keep_full():
        while not drained.wait(0.001):
            _fill(folder)
        (folder / "other").unlink()

    _fill(folder)
    threading.Thread(target=keep_full, daemon=True).start()
    _publish_until_stopped(broker, flow, folder)
    return _drain_and_resume(broker, flow, folder, drained.set)


def _publish_half(flow, folder):
    flow.run(sent=shutil.disk_usage(folder).total // 2 // (SIZE + 150))
    time.sleep(2)  # the broker sets its ballast aside within a second


def _publish_until_stopped(broker, flow, folder):
    publisher = flow.publisher
    while True:
        check(flow.sent * SIZE < shutil.disk_usage(folder).total, "more was confirmed than the disk can hold")
        publisher.send(WINDOW - len(publisher.unconfirmed))
        publisher.flush()
        if select.select([publisher.socket], [], [], 0.01 if publisher.unsent and STOPPED not in broker.log else 2)[0]:
            publisher.read()
        elif STOPPED in broker.log:
            return


def _drain_and_resume(broker, flow, folder, drained=lambda: None):
    publisher, consumer = flow.publisher, flow.consumer
    confirmed_count = flow.sent - len(publisher.unconfirmed)
    figures = {"messages confirmed": confirmed_count, "MiB free when stopped": shutil.disk_usage(folder).free / 2**20}
    flow.subscribe()
    while consumer.received < confirmed_count:
        consumer.flush()
        check(select.select([consumer.socket], [], [], 30)[0], f"deliveries stopped at {consumer.received}")
        consumer.read()
    drained()
    started = time.perf_counter()
    flow.run(flow.sent + WINDOW, flow.sent + WINDOW)
    figures["seconds from drained to publishing again"] = time.perf_counter() - started
    check(RESUMED in broker.log, "the log doesn't say that publishers may go on")
    flow.run(flow.sent + confirmed_count, flow.sent + confirmed_count)
    return figures


def _fill(folder):
    with (folder / "other").open("ab", buffering=0) as file:
        for size in (1 << 20, 1 << 10):
            try:
                while file.write(bytes(size)):
                    pass
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise


@contextmanager
def _mounted(mib, file_system):
    with tempfile.TemporaryDirectory(prefix="qmesh-full-") as scratch:
        folder, image = Path(scratch, "mounted"), Path(scratch, "image")
        folder.mkdir()
        if file_system == "tmpfs":
            run("mount", "-t", "tmpfs", "-o", f"size={mib}m", "tmpfs", folder)
        else:
            run("mkfs.ext4", "-q", "-m", "0", "-b", "4096", image, f"{mib}M")
            run("mount", "-o", "loop", image, folder)
        try:
            yield folder
        finally:
            run("umount", folder)
