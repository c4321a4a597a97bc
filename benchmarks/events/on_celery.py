"""Celery at its quickest: no results, no publisher confirms, early acknowledgements and a deep prefetch."""

import os

from celery import Celery

from benchmarks.events.tally import tally

app = Celery(broker=os.environ.get("BROKER_URL"))
app.conf.update(
    task_default_queue=os.environ.get("QUEUE"),
    task_ignore_result=True,
    worker_prefetch_multiplier=1024,
    worker_enable_remote_control=False,
)


@app.task(name="like")
def like(actor, owner, data):
    tally()
