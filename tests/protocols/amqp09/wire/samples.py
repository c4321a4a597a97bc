"""Random wire values from a seeded generator."""

from datetime import UTC, datetime
from decimal import Decimal

from qmesh.protocols.amqp09.wire import fields
from qmesh.protocols.amqp09.wire.properties import Properties
from qmesh.protocols.amqp09.wire.tables import encode_table


def text(random, length_max=60):
    return "".join(random.choices("abc.*# é\n\0日", k=random.choice([0, 1, 5, length_max])))


def value(random, depth):
    makers = [
        lambda: None,
        lambda: random.random() < 0.5,
        lambda: random.randint(-(2**63), 2**63 - 1),
        random.random,
        lambda: text(random, 300),
        lambda: random.randbytes(random.randrange(9)),
        lambda: Decimal(random.randint(-(2**31), 2**31 - 1)).scaleb(-random.randrange(6)),
        lambda: datetime.fromtimestamp(random.randrange(2**33), UTC),
    ]
    if depth:
        makers += [lambda: table(random, depth - 1), lambda: [value(random, depth - 1) for _ in range(3)]]
    return random.choice(makers)()


def table(random, depth=2):
    return {text(random): value(random, depth) for _ in range(random.randrange(5))}


def field_values(random, struct_type):
    makers = {
        fields.Bit: lambda: random.random() < 0.5,
        fields.Octet: lambda: random.getrandbits(8),
        fields.Short: lambda: random.getrandbits(16),
        fields.Long: lambda: random.getrandbits(32),
        fields.LongLong: lambda: random.getrandbits(64),
        fields.Name: lambda: text(random),
        fields.Text: lambda: text(random),
        fields.Blob: lambda: encode_table(table(random)),
        fields.Fields: lambda: table(random),
    }
    by_type = {id(hint.__metadata__[0]): make for hint, make in makers.items()}
    return {name: by_type[id(field_type)]() for name, field_type in fields.layout(struct_type).items()}


def properties(random):
    return Properties(
        **{name: each for name, each in field_values(random, Properties).items() if random.random() < 0.4}
    )


def damaged(random, data):
    """The data with one byte changed, added or dropped."""
    at = random.randrange(len(data))
    return data[:at] + random.randbytes(random.randrange(2)) + data[at + random.randrange(2) :]
