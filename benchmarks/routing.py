"""What a publish to a topic exchange costs the core with 1,000 and with 10,000 bindings.

Patterns mix words, `*` and `#`, and each key fits one of them. No key repeats, so the route cache never helps.
"""

import functools
import time

from benchmarks.measure import Bar, Result, alternate, parser_for, report
from qmesh.broker import Broker, MemoryDisk, Message, Outcome
from qmesh.discovery import Plugins
from qmesh.net import EmbeddedEventLoop
from qmesh.protocols.formats import AMQP_0_9_1, FORMATS

MESSAGES = 30_000
QUEUES = 100
GROWTH_MAX = 1.5
PATTERNS = ("orders.{}.#", "*.{}.paid.*", "#.{}.*.*")


def measure(binding_count):
    loop = EmbeddedEventLoop()
    broker = Broker(loop, MemoryDisk(), Plugins(FORMATS))
    host = broker.virtual_host("/")
    queues = [host.declare_queue(f"queue-{number}", None) for number in range(QUEUES)]
    for number in range(binding_count):
        pattern = PATTERNS[number % len(PATTERNS)].format(f"shop{number}")
        host.topology.bind("amq.topic", queues[number % QUEUES], pattern, {})
    keys = [f"orders.shop{number % binding_count}.paid.{number}" for number in range(MESSAGES)]

    started = time.process_time()
    outcomes = {host.publish("amq.topic", key, Message(AMQP_0_9_1.id, b"x", 1)) for key in keys}
    seconds = time.process_time() - started

    if outcomes != {Outcome.ROUTED}:
        raise SystemExit(f"some messages were not routed: {outcomes}")
    broker.close()
    loop.run_pending_tasks()
    return {"us_per_message": seconds / MESSAGES * 1e6}


def results(arguments=None):
    rounds = parser_for(__doc__, rounds=5).parse_args(arguments).rounds
    table = alternate({f"{count:,} bindings": functools.partial(measure, count) for count in (1000, 10_000)}, rounds)
    few, many = (figures["us_per_message"] for figures in table.values())
    bar = Bar("Cost of a message with ten times the bindings, to that with fewer", many / few, at_most=GROWTH_MAX)
    yield Result("routing", "the core alone, on a topic exchange", table, [bar])


if __name__ == "__main__":
    report(results())
