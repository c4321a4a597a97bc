"""The three versions that share this wire format, and how each numbers and lays out its methods.

Each dialect includes RabbitMQ's and Qpid's extensions, whose numbers do not clash.
"""

import struct
from collections.abc import Mapping

from qmesh.protocols.amqp.versions import HEADERS
from qmesh.protocols.amqp09.wire import methods as m
from qmesh.protocols.amqp09.wire.errors import AmqpError, ReplyCode, malformed
from qmesh.protocols.amqp09.wire.fields import BIT, Reader, layout
from qmesh.protocols.amqp09.wire.frames import METHOD, frame

MethodId = tuple[int, int]

_ID = struct.Struct(">HH")


class Dialect:
    """Encodes and decodes the methods of one protocol version."""

    def __init__(
        self,
        name: str,
        version: tuple[int, int],
        ids: Mapping[type[m.Method], MethodId],
        late_fields: Mapping[type[m.Method], str] = {},
    ) -> None:
        """`late_fields` names the last field of methods that gained it after this version.

        Some peers send such a field anyway, so it is read if present, and written only if it is not empty.
        """
        self.name = name
        self.header = HEADERS[name][0]
        self.version = version
        self.ids = ids
        self._types = {method_id: method_type for method_type, method_id in ids.items()}
        self._late_fields = late_fields

    def __repr__(self) -> str:
        return f"<AMQP {self.name}>"

    def frame(self, channel: int, method: m.Method) -> bytes:
        return frame(METHOD, channel, self.encode(method))

    def encode(self, method: m.Method) -> bytes:
        method_type = type(method)
        if method_type not in self.ids:
            raise ValueError(f"AMQP {self.name} has no {method_type.__name__}")
        late_field = self._late_fields.get(method_type)
        data = bytearray(_ID.pack(*self.ids[method_type]))
        bit = 0
        for name, field_type in layout(method_type).items():
            value = getattr(method, name)
            if field_type is BIT:
                if not bit:
                    data.append(0)
                data[-1] |= bool(value) << bit
                bit += 1
            elif value or name != late_field:
                data += field_type.write(value)
                bit = 0
        return bytes(data)

    def decode(self, payload: bytes) -> m.Method:
        reader = Reader(payload)
        class_id, method_id = _ID.unpack(reader.take(_ID.size))
        method_type = self._types.get((class_id, method_id))
        if method_type is None:
            raise AmqpError(ReplyCode.NOT_IMPLEMENTED, f"no method {class_id}/{method_id} in AMQP {self.name}")
        late_field = self._late_fields.get(method_type)
        values = []
        bit = bits = 0
        for name, field_type in layout(method_type).items():
            if field_type is BIT:
                if not bit:
                    bits = reader.number(1)
                values.append(bool(bits >> bit & 1))
                bit += 1
            elif name != late_field or not reader.finished:
                values.append(field_type.read(reader))
                bit = 0
        if not reader.finished:
            raise malformed(f"{method_type.__name__} has bytes after its last field")
        return method_type(*values)


def _numbered(class_id: int, methods: Mapping[int, type[m.Method]]) -> dict[type[m.Method], MethodId]:
    return {method_type: (class_id, method_id) for method_id, method_type in methods.items()}


# fmt: off
_IDS_0_9_1 = (
    _numbered(10, {
        10: m.ConnectionStart, 11: m.ConnectionStartOk,
        20: m.ConnectionSecure, 21: m.ConnectionSecureOk,
        30: m.ConnectionTune, 31: m.ConnectionTuneOk,
        40: m.ConnectionOpen, 41: m.ConnectionOpenOk,
        50: m.ConnectionClose, 51: m.ConnectionCloseOk,
        60: m.ConnectionBlocked, 61: m.ConnectionUnblocked,
        70: m.ConnectionUpdateSecret, 71: m.ConnectionUpdateSecretOk,
    })
    | _numbered(20, {
        10: m.ChannelOpen, 11: m.ChannelOpenOk,
        20: m.ChannelFlow, 21: m.ChannelFlowOk,
        40: m.ChannelClose, 41: m.ChannelCloseOk,
    })
    | _numbered(30, {10: m.AccessRequest, 11: m.AccessRequestOk})
    | _numbered(40, {
        10: m.ExchangeDeclare, 11: m.ExchangeDeclareOk,
        20: m.ExchangeDelete, 21: m.ExchangeDeleteOk,
        22: m.ExchangeBound, 23: m.ExchangeBoundOk,
        30: m.ExchangeBind, 31: m.ExchangeBindOk,
        40: m.ExchangeUnbind, 51: m.ExchangeUnbindOk,
    })
    | _numbered(50, {
        10: m.QueueDeclare, 11: m.QueueDeclareOk,
        20: m.QueueBind, 21: m.QueueBindOk,
        30: m.QueuePurge, 31: m.QueuePurgeOk,
        40: m.QueueDelete, 41: m.QueueDeleteOk,
        50: m.QueueUnbind, 51: m.QueueUnbindOk,
    })
    | _numbered(60, {
        10: m.BasicQos, 11: m.BasicQosOk,
        20: m.BasicConsume, 21: m.BasicConsumeOk,
        30: m.BasicCancel, 31: m.BasicCancelOk,
        40: m.BasicPublish, 50: m.BasicReturn, 60: m.BasicDeliver,
        70: m.BasicGet, 71: m.BasicGetOk, 72: m.BasicGetEmpty,
        80: m.BasicAck, 90: m.BasicReject, 120: m.BasicNack,
        100: m.BasicRecoverAsync, 110: m.BasicRecover, 111: m.BasicRecoverOk,
    })
    | _numbered(85, {10: m.ConfirmSelect, 11: m.ConfirmSelectOk})
    | _numbered(90, {
        10: m.TxSelect, 11: m.TxSelectOk,
        20: m.TxCommit, 21: m.TxCommitOk,
        30: m.TxRollback, 31: m.TxRollbackOk,
    })
)
# fmt: on

# Neither older specification answers a recover. These are the numbers under which Qpid does.
_IDS_0_9 = _IDS_0_9_1 | _numbered(60, {102: m.BasicRecover, 101: m.BasicRecoverOk})
_NOT_IN_0_8 = (m.ConnectionBlocked, m.ConnectionUnblocked, m.QueueUnbind, m.QueueUnbindOk, m.BasicRecoverAsync)
_IDS_0_8 = (
    {method_type: method_id for method_type, method_id in _IDS_0_9.items() if method_type not in _NOT_IN_0_8}
    | _numbered(10, {60: m.ConnectionClose, 61: m.ConnectionCloseOk})
    | _numbered(60, {100: m.BasicRecover})
)

AMQP_0_9_1 = Dialect("0-9-1", (0, 9), _IDS_0_9_1)
AMQP_0_9 = Dialect("0-9", (0, 9), _IDS_0_9)
AMQP_0_8 = Dialect("0-8", (8, 0), _IDS_0_8, {m.ChannelOpenOk: "channel_id", m.BasicConsume: "arguments"})

DIALECTS = (AMQP_0_9_1, AMQP_0_9, AMQP_0_8)  # best first
DIALECT_BY_HEADER = {header: dialect for dialect in DIALECTS for header in HEADERS[dialect.name]}
