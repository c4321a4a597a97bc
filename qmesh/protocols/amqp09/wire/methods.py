"""Every method, with its fields in wire order. `dialects` gives them their numbers.

The fields that 0-9-1 reserves keep their 0-8 names, such as `ticket`. Receivers ignore them.
"""

from msgspec import Struct, field

from qmesh.protocols.amqp.confidential import Confidential
from qmesh.protocols.amqp09.wire.fields import Bit, Blob, Fields, Long, LongLong, Name, Octet, Short, Text


class Method(Struct):
    pass


class ConnectionStart(Method):
    version_major: Octet = 0
    version_minor: Octet = 9
    server_properties: Fields = field(default_factory=dict)
    mechanisms: Blob = b"PLAIN"
    locales: Blob = b"en_US"


class ConnectionStartOk(Confidential, Method):
    client_properties: Fields = field(default_factory=dict)
    mechanism: Name = "PLAIN"
    response: Blob = b""
    locale: Text = "en_US"


class ConnectionSecure(Method):
    challenge: Blob = b""


class ConnectionSecureOk(Confidential, Method):
    response: Blob = b""


class ConnectionTune(Method):
    channel_max: Short = 0
    frame_max: Long = 0
    heartbeat: Short = 0


class ConnectionTuneOk(Method):
    channel_max: Short = 0
    frame_max: Long = 0
    heartbeat: Short = 0


class ConnectionOpen(Method):
    virtual_host: Name = "/"
    capabilities: Text = ""
    insist: Bit = False


class ConnectionOpenOk(Method):
    known_hosts: Text = ""


class ConnectionClose(Method):
    reply_code: Short = 200
    reply_text: Text = ""
    class_id: Short = 0
    method_id: Short = 0


class ConnectionCloseOk(Method):
    pass


class ConnectionBlocked(Method):
    reason: Text = ""


class ConnectionUnblocked(Method):
    pass


class ConnectionUpdateSecret(Confidential, Method):
    new_secret: Blob = b""
    reason: Text = ""


class ConnectionUpdateSecretOk(Method):
    pass


class ChannelOpen(Method):
    out_of_band: Text = ""


class ChannelOpenOk(Method):
    channel_id: Blob = b""


class ChannelFlow(Method):
    active: Bit = True


class ChannelFlowOk(Method):
    active: Bit = True


class ChannelClose(Method):
    reply_code: Short = 200
    reply_text: Text = ""
    class_id: Short = 0
    method_id: Short = 0


class ChannelCloseOk(Method):
    pass


class AccessRequest(Method):
    realm: Text = "/data"
    exclusive: Bit = False
    passive: Bit = False
    active: Bit = False
    write: Bit = False
    read: Bit = False


class AccessRequestOk(Method):
    ticket: Short = 0


class ExchangeDeclare(Method):
    ticket: Short = 0
    exchange: Name = ""
    type: Name = "direct"
    passive: Bit = False
    durable: Bit = False
    auto_delete: Bit = False
    internal: Bit = False
    nowait: Bit = False
    arguments: Fields = field(default_factory=dict)


class ExchangeDeclareOk(Method):
    pass


class ExchangeDelete(Method):
    ticket: Short = 0
    exchange: Name = ""
    if_unused: Bit = False
    nowait: Bit = False


class ExchangeDeleteOk(Method):
    pass


class ExchangeBound(Method):
    """Qpid's extension: does this exchange, queue or binding exist?"""

    exchange: Name = ""
    routing_key: Name = ""
    queue: Name = ""


class ExchangeBoundOk(Method):
    reply_code: Short = 0
    reply_text: Text = ""


class ExchangeBind(Method):
    ticket: Short = 0
    destination: Name = ""
    source: Name = ""
    routing_key: Name = ""
    nowait: Bit = False
    arguments: Fields = field(default_factory=dict)


class ExchangeBindOk(Method):
    pass


class ExchangeUnbind(Method):
    ticket: Short = 0
    destination: Name = ""
    source: Name = ""
    routing_key: Name = ""
    nowait: Bit = False
    arguments: Fields = field(default_factory=dict)


class ExchangeUnbindOk(Method):
    pass


class QueueDeclare(Method):
    ticket: Short = 0
    queue: Name = ""
    passive: Bit = False
    durable: Bit = False
    exclusive: Bit = False
    auto_delete: Bit = False
    nowait: Bit = False
    arguments: Fields = field(default_factory=dict)


class QueueDeclareOk(Method):
    queue: Name = ""
    message_count: Long = 0
    consumer_count: Long = 0


class QueueBind(Method):
    ticket: Short = 0
    queue: Name = ""
    exchange: Name = ""
    routing_key: Name = ""
    nowait: Bit = False
    arguments: Fields = field(default_factory=dict)


class QueueBindOk(Method):
    pass


class QueuePurge(Method):
    ticket: Short = 0
    queue: Name = ""
    nowait: Bit = False


class QueuePurgeOk(Method):
    message_count: Long = 0


class QueueDelete(Method):
    ticket: Short = 0
    queue: Name = ""
    if_unused: Bit = False
    if_empty: Bit = False
    nowait: Bit = False


class QueueDeleteOk(Method):
    message_count: Long = 0


class QueueUnbind(Method):
    ticket: Short = 0
    queue: Name = ""
    exchange: Name = ""
    routing_key: Name = ""
    arguments: Fields = field(default_factory=dict)


class QueueUnbindOk(Method):
    pass


class BasicQos(Method):
    prefetch_size: Long = 0
    prefetch_count: Short = 0
    global_: Bit = False


class BasicQosOk(Method):
    pass


class BasicConsume(Method):
    ticket: Short = 0
    queue: Name = ""
    consumer_tag: Name = ""
    no_local: Bit = False
    no_ack: Bit = False
    exclusive: Bit = False
    nowait: Bit = False
    arguments: Fields = field(default_factory=dict)


class BasicConsumeOk(Method):
    consumer_tag: Name = ""


class BasicCancel(Method):
    consumer_tag: Name = ""
    nowait: Bit = False


class BasicCancelOk(Method):
    consumer_tag: Name = ""


class BasicPublish(Method):
    ticket: Short = 0
    exchange: Name = ""
    routing_key: Name = ""
    mandatory: Bit = False
    immediate: Bit = False


class BasicReturn(Method):
    reply_code: Short = 0
    reply_text: Text = ""
    exchange: Name = ""
    routing_key: Name = ""


class BasicDeliver(Method):
    consumer_tag: Name = ""
    delivery_tag: LongLong = 0
    redelivered: Bit = False
    exchange: Name = ""
    routing_key: Name = ""


class BasicGet(Method):
    ticket: Short = 0
    queue: Name = ""
    no_ack: Bit = False


class BasicGetOk(Method):
    delivery_tag: LongLong = 0
    redelivered: Bit = False
    exchange: Name = ""
    routing_key: Name = ""
    message_count: Long = 0


class BasicGetEmpty(Method):
    cluster_id: Text = ""


class BasicAck(Method):
    delivery_tag: LongLong = 0
    multiple: Bit = False


class BasicReject(Method):
    delivery_tag: LongLong = 0
    requeue: Bit = False


class BasicRecoverAsync(Method):
    requeue: Bit = False


class BasicRecover(Method):
    requeue: Bit = False


class BasicRecoverOk(Method):
    pass


class BasicNack(Method):
    delivery_tag: LongLong = 0
    multiple: Bit = False
    requeue: Bit = False


class ConfirmSelect(Method):
    nowait: Bit = False


class ConfirmSelectOk(Method):
    pass


class TxSelect(Method):
    pass


class TxSelectOk(Method):
    pass


class TxCommit(Method):
    pass


class TxCommitOk(Method):
    pass


class TxRollback(Method):
    pass


class TxRollbackOk(Method):
    pass
