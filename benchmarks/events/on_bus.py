import os

from benchmarks.events.tally import tally
from qmesh.events import EventBus

bus = EventBus(os.environ["BROKER_URL"], os.environ["QUEUE"])


@bus.handler("like")
def like(event):
    tally()
