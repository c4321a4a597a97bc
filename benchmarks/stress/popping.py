"""What popped messages cost while nobody acknowledges them, and what popping costs beside pulling."""

import sys
from functools import partial

from benchmarks.measure import Bar, Result, alternate, wait_until_quiet
from benchmarks.pauses import PAUSE_MS_MAX, TimedQmesh
from benchmarks.stress.housekeeping import bystander
from qmesh.broker.groups.receipts import INVISIBLE_MS_MAX
from qmesh.broker.groups.settings import GroupSettings
from qmesh.protocols.rocketmq.wire.codes import PullFlag, Request
from qmesh.protocols.rocketmq.wire.properties import Property, encode_properties
from qmesh.protocols.rocketmq.wire.records import decode_records
from tests.support.pop_client import PopClient
from tests.support.server import QmeshProcess

MIB_MAX = 100
BODY_BYTES = 100
SEND_COUNT = 1000
GROUP_SIZE = 10
"""The messages of each message group."""


def leases(count):
    """The memory of a broker whose messages are all popped and unacknowledged, and a bystander's longest wait."""
    table, added_mib = {}, []
    with TimedQmesh() as server:
        _fill(server, count)
        for group, is_ordered in ("unordered", False), ("ordered", True):
            before_mib = _restart(server)
            with PopClient(server.broker_address, group) as client, bystander(server, table, f"{group}, popping"):
                client.declare_group(GroupSettings(group, consume_message_orderly=is_ordered))
                _pop_all(client, count // GROUP_SIZE if is_ordered else count)
            table[f"{group}, restarted"] = {"mib": _restart(server)}
            added_mib += [table[f"{group}, {step}"]["mib"] - before_mib for step in ("popping", "restarted")]
            with PopClient(server.broker_address, group) as client, bystander(server, table, f"{group}, deleting"):
                if client.pop(1000) or client.has_finished():
                    sys.exit("the leases did not survive the restart")
                wait_until_quiet(server.pid)
                client.ask(Request.DELETE_SUBSCRIPTIONGROUP, groupName=group, cleanOffset="true")
                wait_until_quiet(server.pid)
        table["none popped"] = {"mib": before_mib}
    longest_ms = max(row.get("without_collector_ms", 0) for row in table.values())
    bars = [
        Bar("Memory that the popped messages add, MiB", max(added_mib), at_most=MIB_MAX),
        Bar("Longest wait, ms", longest_ms, at_most=PAUSE_MS_MAX),
    ]
    return Result("leases", f"{count:,} popped and unacknowledged messages", table, bars)


def popping(count, rounds):
    """The broker's CPU time for each message of a backlog, popped and acknowledged or else pulled and committed."""
    groups = (f"g{number}" for number in range(sys.maxsize))
    with QmeshProcess() as server:
        _fill(server, count)

        def run(consume, batch_count):
            with PopClient(server.broker_address, next(groups)) as client:
                before = server.cpu_seconds()
                if consume(client, batch_count) != count:
                    sys.exit("a message is missing or repeated")
                return {"cpu_us": (server.cpu_seconds() - before) / count * 1e6}

        ways = {"pull": _pull, "pop": _pop}
        table = alternate(
            {f"{way}, {n} at once": partial(run, ways[way], n) for n in (32, 1024) for way in ways}, rounds
        )
    return Result("popping", f"the broker's CPU time for each of {count:,} messages", table)


def _fill(server, count):
    """A message group's messages are neighbours in one queue."""

    def properties_of(body):
        return encode_properties({Property.SHARDING_KEY: str(int(body) // GROUP_SIZE)})

    with PopClient(server.broker_address) as client:
        for turn, start in enumerate(range(0, count, SEND_COUNT)):
            bodies = [(b"%d" % number).ljust(BODY_BYTES) for number in range(start, min(start + SEND_COUNT, count))]
            client.send(bodies, turn % client.QUEUE_COUNT, properties_of)


def _restart(server):
    server.stop()
    server.start()
    wait_until_quiet(server.pid)
    return server.private_mib()


def _pop_all(client, expected_count):
    while popped := client.pop(INVISIBLE_MS_MAX, count_max=256):
        expected_count -= len(popped)
    if expected_count:
        sys.exit("a message is missing or repeated")


def _pop(client, batch_count):
    done = 0
    while (popped := client.pop(60_000, batch_count)) and client.ack(popped):
        done += len(popped)
    return done


def _pull(client, batch_count):
    done, flags = 0, PullFlag.SUBSCRIPTION | PullFlag.COMMIT_OFFSET
    for index in range(client.QUEUE_COUNT):
        offset, end = 0, int(client.ask(Request.GET_MAX_OFFSET, queueId=index).fields["offset"])
        while offset < end:
            place = {"queueId": index, "queueOffset": offset, "commitOffset": offset}
            answer = client.ask(Request.PULL_MESSAGE, maxMsgNums=batch_count, sysFlag=flags, subscription="*", **place)
            offset = int(answer.fields["nextBeginOffset"])
            done += len(decode_records(answer.body))
    return done
