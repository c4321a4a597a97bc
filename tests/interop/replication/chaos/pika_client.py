"""Publishes to two queues until the file `stop` appears. It consumes one all along, and the other after that."""

import contextlib
import itertools
import time
from pathlib import Path
from threading import Thread

import pika
from pika.adapters.utils.connection_workflow import AMQPConnectorException

from tests.interop.replication.chaos.history import LATE, LIVE, record
from tests.interop.replication.three_machines import HOSTS

NODES = [pika.ConnectionParameters(host, heartbeat=2, socket_timeout=1, stack_timeout=2) for host in HOSTS.values()]
ids = itertools.count()


def with_channel(work, *arguments):
    while True:
        with (
            contextlib.suppress(pika.exceptions.AMQPError, AMQPConnectorException, OSError),
            pika.BlockingConnection(NODES) as connection,
        ):
            return work(connection.channel(), *arguments)
        time.sleep(0.2)


def declare(channel):
    for queue in (LIVE, LATE):
        channel.queue_declare(queue, durable=True)
        channel.queue_bind(queue, "amq.fanout")


def publish(channel):
    channel.confirm_delivery()
    while not Path("stop").exists():
        record("sent", number := next(ids))
        channel.basic_publish("amq.fanout", "", f"{number:<1024}", pika.BasicProperties(delivery_mode=2))
        record("confirmed", number)
        time.sleep(0.03)


def consume(channel, queue):
    channel.basic_qos(prefetch_count=100)
    for delivery, _, body in channel.consume(queue):
        record(queue, int(body))
        channel.basic_ack(delivery.delivery_tag)


if __name__ == "__main__":
    with_channel(declare)
    Thread(target=with_channel, args=(consume, LIVE)).start()
    with_channel(publish)
    with_channel(consume, LATE)
