"""The message formats of the built-in protocols."""

from qmesh.broker.messages.codecs import MessageFormat

AMQP_0_9_1 = MessageFormat(1, "amqp-0-9-1", "qmesh.protocols.amqp09.server.codec:AmqpCodec")
AMQP_0_10 = MessageFormat(2, "amqp-0-10", "qmesh.protocols.amqp010.server.codec:Amqp010Codec")
AMQP_1_0 = MessageFormat(3, "amqp-1.0", "qmesh.protocols.amqp10.server.codec:Amqp10Codec")
ROCKETMQ = MessageFormat(4, "rocketmq", "qmesh.protocols.rocketmq.server.codec:RocketMQCodec", reads_topics=True)

FORMATS = (AMQP_0_9_1, AMQP_0_10, AMQP_1_0, ROCKETMQ)
