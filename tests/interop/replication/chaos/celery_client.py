"""A Celery worker, or with the argument `send` a client that calls its task until the file `stop` appears."""

import contextlib
import itertools
import os
import sys
import time
from pathlib import Path

from celery import Celery

from tests.interop.replication.chaos.history import LIVE, record
from tests.interop.replication.three_machines import HOSTS

app = Celery("chaos", broker=";".join(f"amqp://{host}" for host in HOSTS.values()))
app.conf.update(
    broker_transport_options={"confirm_publish": True},
    broker_connection_max_retries=None,
    task_acks_late=True,
    task_publish_retry=False,
)


@app.task(name="note")
def note(number):
    record(LIVE, number)


def send():
    for number in itertools.takewhile(lambda _: not Path("stop").exists(), itertools.count()):
        record("sent", number)
        with contextlib.suppress(Exception):
            note.apply_async([number], confirm_timeout=5)
            record("confirmed", number)
        time.sleep(0.1)


if __name__ == "__main__":
    os.chdir(sys.argv[2])
    if sys.argv[1] == "send":
        send()
    else:
        app.worker_main(["worker", "--pool=solo", "--without-mingle", "--without-gossip"])
