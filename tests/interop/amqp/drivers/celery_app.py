"""A Celery application with stock settings, and with priority or quorum queues."""

import os
import time
from pathlib import Path

from celery import Celery

MODES = {
    "stock": {},
    "one-at-a-time": {"worker_prefetch_multiplier": 1, "task_queue_max_priority": 10, "task_acks_late": True},
    "quorum": {
        "task_default_queue_type": "quorum",
        "task_default_exchange_type": "topic",
        "broker_transport_options": {"confirm_publish": True},
    },
}


def make_app(url, mode):
    app = Celery("shop", broker=url, backend="rpc://", set_as_current=False)
    app.conf.update(MODES[mode], task_default_queue=mode)
    for task in (add, note, wait_for_file):
        app.task(task, name=task.__name__, shared=False)
    app.task(succeed_on_attempt, name="succeed_on_attempt", bind=True, shared=False)
    return app


def add(x, y):
    return x + y


def note(word):
    """Add a line to a file in the worker's folder, and tell the time."""
    with open("notes", "a") as notes:
        print(word, file=notes)
    return time.time()


def wait_for_file(name):
    note(f"waiting for {name}")
    while not Path(name).exists():
        time.sleep(0.02)


def succeed_on_attempt(task, attempt):
    if task.request.retries + 1 < attempt:
        raise task.retry(countdown=1)
    return task.request.retries + 1


if __name__ == "__main__":
    make_app(os.environ["AMQP_URL"], os.environ["MODE"]).worker_main(
        ["worker", "--concurrency=1", "--loglevel=info", "--task-events", f"--hostname={os.environ['MODE']}@localhost"]
    )
