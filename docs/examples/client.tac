from twisted.application.internet import TimerService
from twisted.application.service import Application
from twisted.internet import reactor

from qmesh import Message, Producer, PushConsumer


def tick():
    producer.send_async(Message("ticks", "tick"))


async def show(message):
    print(message.body.decode(), "from", message.queue.broker_name)


application = Application("ticker")
producer = Producer(group="clock")  # No URL: the name servers are those in NAMESRV_ADDR.
consumer = PushConsumer(group="display", topics={"ticks": "*"}, handler=show, loop=reactor)
for service in (producer, consumer, TimerService(0.5, tick)):
    service.setServiceParent(application)
