"""Seeded values of every wire type."""

from datetime import UTC, datetime
from decimal import Decimal
from typing import get_args, get_type_hints
from uuid import UUID

from qmesh.protocols.amqp010.wire import fields as f
from qmesh.protocols.amqp010.wire import methods as m
from qmesh.protocols.amqp010.wire.properties import DeliveryProperties, Header, MessageProperties, ReplyTo
from qmesh.protocols.amqp010.wire.values import encode_map


def text(chance):
    return "".join(chance.choices("ab.é😀", k=chance.randrange(8)))


def value(chance, depth=0):
    makers = [
        lambda: None,
        lambda: chance.random() < 0.5,
        lambda: chance.randrange(-(2**63), 2**64),
        chance.random,
        lambda: text(chance),
        lambda: chance.randbytes(5),
        lambda: Decimal(chance.randrange(-(10**12), 10**12)).scaleb(-3),
        lambda: datetime.fromtimestamp(chance.randrange(2**32), UTC),
        lambda: [value(chance, depth + 1) for _ in range(chance.randrange(3))],
        lambda: table(chance, depth + 1),
    ]
    return chance.choice(makers if depth < 3 else makers[:-2])()


def table(chance, depth=0):
    return {text(chance): value(chance, depth) for _ in range(chance.randrange(4))}


def packed(chance, kind):
    makers = {
        f.Bit: lambda: chance.random() < 0.5,
        f.Uint8: lambda: chance.getrandbits(8),
        f.Uint16: lambda: chance.getrandbits(16),
        f.Uint32: lambda: chance.getrandbits(32),
        f.Uint64: lambda: chance.getrandbits(64),
        f.CommandId: lambda: chance.getrandbits(32),
        f.Uuid: lambda: UUID(int=chance.getrandbits(128)),
        **dict.fromkeys([f.Name, f.Str8, f.Str16], lambda: text(chance)),
        **dict.fromkeys([f.Vbin16, f.Vbin32], lambda: chance.randbytes(chance.randrange(6))),
        f.Commands: lambda: tuple((chance.getrandbits(32), chance.getrandbits(32)) for _ in range(chance.randrange(3))),
        f.Map: lambda: table(chance),
        f.Strings: lambda: [text(chance) for _ in range(chance.randrange(3))],
        m.AnyResult: lambda: packed(chance, chance.choice(m.Result.__subclasses__())),
    }
    found = {}
    for name, hint in get_type_hints(kind, include_extras=True).items():
        if name in kind.__struct_fields__ and chance.random() < 0.7:
            maker = makers.get(hint) or makers.get(get_args(hint)[0])
            found[name] = maker() if maker else packed(chance, ReplyTo)
    return kind(**found)


def header(chance):
    """One that a broker accepts from `guest`."""
    delivery, message = packed(chance, DeliveryProperties), packed(chance, MessageProperties)
    delivery.priority = chance.choice([None, 0, 9])
    delivery.delivery_mode = chance.choice([None, 1, 2])
    message.user_id = chance.choice([None, b"guest"])
    message.application_headers = chance.choice([None, encode_map(table(chance))])
    if chance.random() < 0.7:
        delivery.ttl = delivery.resume_id = delivery.resume_ttl = message.reply_to = None
    return Header(delivery, message)
