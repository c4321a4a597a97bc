"""Topic `T` is also the exchange `qmesh.topic.T`, with the tag as routing key."""

from qmesh.broker.routing.exchange import Exchange, ExchangeDefinition
from qmesh.broker.routing.exchange_types import TopicMatcher
from qmesh.broker.topics.topic import Topic

TOPIC_PREFIX = "qmesh.topic."
TOPIC_HOST = "/"


class TopicExchange(Exchange):
    """What reaches it joins the topic, and what joins the topic follows its bindings."""

    def __init__(self, topic: Topic) -> None:
        super().__init__(TOPIC_HOST, ExchangeDefinition(name=TOPIC_PREFIX + topic.name, type="topic"), TopicMatcher())
        self.topic = topic
