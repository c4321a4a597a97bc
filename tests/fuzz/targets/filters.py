"""The small languages in which clients say what they want: SQL92, tags, addresses and arguments."""

from functools import partial

from qmesh.broker.errors import PreconditionFailedError
from qmesh.broker.messages.values import pack_table, unpack_table
from qmesh.broker.queues.arguments import QueueArguments
from qmesh.broker.topics import sql
from qmesh.broker.topics.errors import FilterError
from qmesh.protocols.amqp09.wire import errors as errors_09
from qmesh.protocols.amqp09.wire.tables import decode_table, encode_table
from qmesh.protocols.amqp10.server.addresses import parse_address
from qmesh.protocols.amqp10.wire import errors as errors_10
from qmesh.protocols.rocketmq.wire.errors import IllegalMessage
from tests.fuzz.harness import Parser, Target, text_parser
from tests.protocols.amqp09.wire import samples
from tests.protocols.rocketmq.harness import compile_filter

PROPERTIES = ["", "a\x011\x02b\x01true\x02TAGS\x01x\x02", "a\x01nan\x02b\x01²\x02c\x011e999\x02"]
CONDITIONS = [
    "a = 1 AND (b <> 'x''y' OR NOT c >= -1.5e3) -- why\n",
    "a IS NOT NULL and b is null /* why */ or TRUE",
    "a NOT BETWEEN 1L AND .5 OR b = FALSE OR c",
    "TAGS IN ('x', 'y') AND a NOT IN ('1')",
    "a CONTAINS '1' OR b NOT STARTSWITH 't' OR c ENDSWITH ''",
    "(" * 40 + "a < b" + ")" * 40,
    "NOT " * (sql.NESTING_MAX - 2) + "a\0a\x01TRUE\x02",
]
ADDRESSES = ["q", "/queue", "/queue/a%2Fb", "/queues/q", "/amq/queue/q", "/exchange/e", "/exchanges/e/k", "/topic/a.#"]
ARGUMENTS = {
    "x-queue-type": "quorum",
    "x-message-ttl": 5,
    "x-overflow": "drop-head",
    "x-dead-letter-exchange": "e",
    "x-dead-letter-routing-key": "k",
    "x-single-active-consumer": True,
}


def apply_filter(kind, text):
    """What follows a NUL is one more message's properties."""
    expression, _, properties = text.partition("\0")
    matches = compile_filter(kind, expression)
    assert all(isinstance(matches(each), bool) for each in [*PROPERTIES, properties])


def read_arguments(data):
    table = decode_table(data)
    QueueArguments.parse(table, "a queue")
    unpack_table(pack_table(table))


def sample_arguments(chance):
    return [encode_table(ARGUMENTS | samples.table(chance)) for _ in range(5)]


TARGET = Target(
    text_parser(partial(apply_filter, "SQL92"), (FilterError, IllegalMessage), CONDITIONS),
    text_parser(partial(apply_filter, "TAG"), (FilterError, IllegalMessage), ["*", "x || y"]),
    text_parser(parse_address, errors_10.AmqpError, ADDRESSES),
    Parser(read_arguments, (errors_09.AmqpError, PreconditionFailedError), sample_arguments),
)
