"""Controls, commands and results, with their fields in wire order.

Controls manage connections and sessions. Commands travel in a session, where each end numbers those that it sends.
"""

from typing import Annotated

from msgspec import Struct, field

from qmesh.protocols.amqp.confidential import Confidential
from qmesh.protocols.amqp010.wire.errors import ProtocolError
from qmesh.protocols.amqp010.wire.fields import (
    Bit,
    CommandId,
    Commands,
    FieldType,
    Map,
    Name,
    Packed,
    Str8,
    Str16,
    Strings,
    Uint8,
    Uint16,
    Uint32,
    Uint64,
    Vbin16,
    Vbin32,
    pack_coded,
    unpack,
)

ACCEPT_EXPLICIT, ACCEPT_NONE = 0, 1
PRE_ACQUIRED, NOT_ACQUIRED = 0, 1
CREDIT, WINDOW = 0, 1
MESSAGES, BYTES = 0, 1
UNLIMITED = 0xFFFFFFFF


class Control(Packed):
    pass


class Command(Packed):
    pass


class Result(Packed):
    pass


class Unsupported(Struct):
    """A command that isn't here: message.resume, or one of the dtx, file and stream classes. It still takes an id."""

    CODE: int


# Results


class Acquired(Result):
    CODE = 0x0404
    transfers: Commands = ()


class ExchangeQueryResult(Result):
    CODE = 0x0701
    type: Name | None = None
    durable: Bit = False
    not_found: Bit = False
    arguments: Map = field(default_factory=dict)


class ExchangeBoundResult(Result):
    CODE = 0x0702
    exchange_not_found: Bit = False
    queue_not_found: Bit = False
    queue_not_matched: Bit = False
    key_not_matched: Bit = False
    args_not_matched: Bit = False


class QueueQueryResult(Result):
    CODE = 0x0801
    queue: Name | None = None
    alternate_exchange: Name | None = None
    durable: Bit = False
    exclusive: Bit = False
    auto_delete: Bit = False
    arguments: Map = field(default_factory=dict)
    message_count: Uint32 = 0
    subscriber_count: Uint32 = 0


_RESULTS = {kind.CODE: kind for kind in Result.__subclasses__()}


def _read_result(data: bytes) -> Result | None:
    code = int.from_bytes(data[:2])
    if data and code not in _RESULTS:
        raise ProtocolError(f"a result is of the unknown type {code:#06x}")
    return unpack(_RESULTS[code], data[2:]) if data else None


AnyResult = Annotated[Result, FieldType(4, True, _read_result, pack_coded)]


# Connections


class ConnectionStart(Control):
    CODE = 0x0101
    server_properties: Map = field(default_factory=dict)
    mechanisms: Strings = field(default_factory=list)
    locales: Strings = field(default_factory=list)


class ConnectionStartOk(Confidential, Control):
    CODE = 0x0102
    client_properties: Map = field(default_factory=dict)
    mechanism: Name = "PLAIN"
    response: Vbin32 = b""
    locale: Str8 = "en_US"


class ConnectionSecure(Control):
    CODE = 0x0103
    challenge: Vbin32 = b""


class ConnectionSecureOk(Confidential, Control):
    CODE = 0x0104
    response: Vbin32 = b""


class ConnectionTune(Control):
    CODE = 0x0105
    channel_max: Uint16 = 0
    max_frame_size: Uint16 = 0
    heartbeat_min: Uint16 = 0
    heartbeat_max: Uint16 = 0


class ConnectionTuneOk(Control):
    CODE = 0x0106
    channel_max: Uint16 = 0
    max_frame_size: Uint16 = 0
    heartbeat: Uint16 = 0


class ConnectionOpen(Control):
    CODE = 0x0107
    virtual_host: Name = ""
    capabilities: Strings | None = None
    insist: Bit = False


class ConnectionOpenOk(Control):
    CODE = 0x0108
    known_hosts: Strings = field(default_factory=list)


class ConnectionRedirect(Control):
    CODE = 0x0109
    host: Str16 = ""
    known_hosts: Strings = field(default_factory=list)


class ConnectionHeartbeat(Control):
    CODE = 0x010A


class ConnectionClose(Control):
    CODE = 0x010B
    reply_code: Uint16 = 200
    reply_text: Str8 = ""


class ConnectionCloseOk(Control):
    CODE = 0x010C


# Sessions


class SessionAttach(Control):
    CODE = 0x0201
    name: Vbin16 = b""
    force: Bit = False


class SessionAttached(Control):
    CODE = 0x0202
    name: Vbin16 = b""


class SessionDetach(Control):
    CODE = 0x0203
    name: Vbin16 = b""


class SessionDetached(Control):
    CODE = 0x0204
    name: Vbin16 = b""
    code: Uint8 = 0


class SessionRequestTimeout(Control):
    CODE = 0x0205
    timeout: Uint32 = 0


class SessionTimeout(Control):
    CODE = 0x0206
    timeout: Uint32 = 0


class SessionCommandPoint(Control):
    CODE = 0x0207
    command_id: CommandId = 0
    command_offset: Uint64 = 0


class SessionExpected(Control):
    CODE = 0x0208
    commands: Commands = ()
    fragments: Vbin32 | None = None


class SessionConfirmed(Control):
    CODE = 0x0209
    commands: Commands = ()
    fragments: Vbin32 | None = None


class SessionCompleted(Control):
    CODE = 0x020A
    commands: Commands = ()
    timely_reply: Bit = False


class SessionKnownCompleted(Control):
    CODE = 0x020B
    commands: Commands = ()


class SessionFlush(Control):
    CODE = 0x020C
    expected: Bit = False
    confirmed: Bit = False
    completed: Bit = False


class SessionGap(Control):
    CODE = 0x020D
    commands: Commands = ()


# Execution


class ExecutionSync(Command):
    CODE = 0x0301


class ExecutionResult(Command):
    CODE = 0x0302
    command_id: CommandId = 0
    value: AnyResult | None = None


class ExecutionException(Command):
    CODE = 0x0303
    error_code: Uint16 = 0
    command_id: CommandId | None = None
    class_code: Uint8 | None = None
    command_code: Uint8 | None = None
    field_index: Uint8 | None = None
    description: Str16 = ""
    error_info: Map | None = None


# Messages


class MessageTransfer(Command):
    CODE = 0x0401
    destination: Name = ""
    accept_mode: Uint8 = ACCEPT_NONE
    acquire_mode: Uint8 = PRE_ACQUIRED


class MessageAccept(Command):
    CODE = 0x0402
    transfers: Commands = ()


class MessageReject(Command):
    CODE = 0x0403
    transfers: Commands = ()
    code: Uint16 = 0
    text: Str8 = ""


class MessageRelease(Command):
    CODE = 0x0404
    transfers: Commands = ()
    set_redelivered: Bit = False


class MessageAcquire(Command):
    CODE = 0x0405
    transfers: Commands = ()


class MessageSubscribe(Command):
    CODE = 0x0407
    queue: Name = ""
    destination: Name = ""
    accept_mode: Uint8 = ACCEPT_EXPLICIT
    acquire_mode: Uint8 = PRE_ACQUIRED
    exclusive: Bit = False
    resume_id: Str16 | None = None
    resume_ttl: Uint64 | None = None
    arguments: Map = field(default_factory=dict)


class MessageCancel(Command):
    CODE = 0x0408
    destination: Name = ""


class MessageSetFlowMode(Command):
    CODE = 0x0409
    destination: Name = ""
    flow_mode: Uint8 = CREDIT


class MessageFlow(Command):
    CODE = 0x040A
    destination: Name = ""
    unit: Uint8 = MESSAGES
    value: Uint32 = 0


class MessageFlush(Command):
    CODE = 0x040B
    destination: Name = ""


class MessageStop(Command):
    CODE = 0x040C
    destination: Name = ""


# Transactions


class TxSelect(Command):
    CODE = 0x0501


class TxCommit(Command):
    CODE = 0x0502


class TxRollback(Command):
    CODE = 0x0503


# Exchanges


class ExchangeDeclare(Command):
    CODE = 0x0701
    exchange: Name = ""
    type: Name = ""
    alternate_exchange: Name | None = None
    passive: Bit = False
    durable: Bit = False
    auto_delete: Bit = False
    arguments: Map = field(default_factory=dict)


class ExchangeDelete(Command):
    CODE = 0x0702
    exchange: Name = ""
    if_unused: Bit = False


class ExchangeQuery(Command):
    CODE = 0x0703
    name: Name = ""


class ExchangeBind(Command):
    CODE = 0x0704
    queue: Name = ""
    exchange: Name = ""
    binding_key: Name | None = None
    arguments: Map = field(default_factory=dict)


class ExchangeUnbind(Command):
    CODE = 0x0705
    queue: Name = ""
    exchange: Name = ""
    binding_key: Name | None = None


class ExchangeBound(Command):
    CODE = 0x0706
    exchange: Name = ""
    queue: Name = ""
    binding_key: Name | None = None
    arguments: Map = field(default_factory=dict)


# Queues


class QueueDeclare(Command):
    CODE = 0x0801
    queue: Name = ""
    alternate_exchange: Name | None = None
    passive: Bit = False
    durable: Bit = False
    exclusive: Bit = False
    auto_delete: Bit = False
    arguments: Map = field(default_factory=dict)


class QueueDelete(Command):
    CODE = 0x0802
    queue: Name = ""
    if_unused: Bit = False
    if_empty: Bit = False


class QueuePurge(Command):
    CODE = 0x0803
    queue: Name = ""


class QueueQuery(Command):
    CODE = 0x0804
    queue: Name = ""


CONTROLS = {kind.CODE: kind for kind in Control.__subclasses__()}
COMMANDS = {kind.CODE: kind for kind in Command.__subclasses__()}
