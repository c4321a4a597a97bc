"""A web application and a Celery application whose producer is started, and used, before the workers are forked."""

import os

from celery import Celery

from qmesh import Message, Producer

producer = Producer(os.environ["ROCKETMQ_URL"], timeout=60).start()
producer.send(Message("started", "before the fork"))
tasks = Celery(broker=os.environ["AMQP_URL"])


@tasks.task(name="report")
def report(topic):
    producer.send(Message(topic, f"{os.getpid()} {producer.client_id}"))


def web(environ, start_response):
    report(environ["PATH_INFO"].strip("/"))
    start_response("204 No Content", [])
    return []
