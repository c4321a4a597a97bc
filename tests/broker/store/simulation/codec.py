"""The plain codec, with what a popping group needs of one."""

from qmesh.broker.topics.codec import MESSAGE_GROUP
from tests.broker.harness import PlainCodec, body_of


def message_group(body):
    return str(int(body) % 2)


class TopicCodec(PlainCodec):
    def properties(self, message):
        return {MESSAGE_GROUP: message_group(body_of(message))}

    def readdress(self, message, topic, properties, retry_count):
        return self.encode(self.decode(message))
