"""A broker's topics and a name server's peer, as the tests of this package need them."""

from qmesh.net import ChannelInitializer, EmbeddedChannel
from qmesh.protocols.rocketmq.wire.bodies import TopicConfig, TopicConfigs, TopicRoute
from qmesh.protocols.rocketmq.wire.codes import Request, Response
from qmesh.protocols.rocketmq.wire.fastjson import decode_body
from qmesh.protocols.rocketmq.wire.frames import Command, decode_commands, encode_command


class Topics:
    """A `TopicSource` with so many queues in each topic."""

    def __init__(self, **queue_counts):
        self.queue_counts = queue_counts
        self.watchers = []

    def topic_config(self, name):
        count = self.queue_counts.get(name)
        return count and TopicConfig(name, count, count)

    def topic_configs(self):
        return TopicConfigs({name: TopicConfig(name, count, count) for name, count in self.queue_counts.items()})

    def watch_topics(self, changed):
        self.watchers.append(changed)

    def become(self, **queue_counts):
        self.queue_counts = queue_counts
        for changed in self.watchers:
            changed()


class Peer(EmbeddedChannel):
    def __init__(self, name_server, loop, **addresses):
        super().__init__(ChannelInitializer(name_server.initialize), loop=loop, **addresses)

    def ask(self, code, body=b"", version=409, **fields):
        fields = {name: str(value) for name, value in fields.items()}
        self.write_inbound(encode_command(Command(code, fields, body, version=version)))
        responses = []
        decode_commands(self.read_outbound_bytes(), responses)
        [response] = responses
        return response

    def route(self, topic):
        response = self.ask(Request.GET_ROUTEINFO_BY_TOPIC, topic=topic)
        return TopicRoute() if response.code == Response.TOPIC_NOT_EXIST else decode_body(response.body, TopicRoute)

    def addresses(self, topic):
        return {broker.broker_name: broker.broker_addrs for broker in self.route(topic).broker_datas}

    def queue_counts(self, topic):
        return {queues.broker_name: queues.write_queue_nums for queues in self.route(topic).queue_datas}
