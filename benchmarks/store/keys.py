"""The time to find one message by its key among many, over RocketMQ's protocol and by a trace over HTTP."""

import hashlib
import json
import random
import statistics
import time
import urllib.request
from pathlib import Path

from benchmarks.store.load import check
from qmesh.protocols.rocketmq.wire.codes import Request, Response
from qmesh.protocols.rocketmq.wire.records import decode_records
from tests.support.pop_client import PopClient
from tests.support.processes import wait_until
from tests.support.server import QmeshProcess

SEND_COUNT = 1000
LOOK_UP_COUNT = 40


def keys(count, size, folder):
    """A `folder` is kept, so that a later run needn't fill it again."""
    with QmeshProcess(*["--data", folder] * bool(folder)) as broker:
        data = Path(folder or broker.data)
        with PopClient(broker.broker_address) as client:
            count = _fill(client, size, count)
        started = broker.cpu_seconds()
        wait_until(lambda: _is_indexed(broker), "the key indexes", timeout=3600, interval=10)
        figures = {
            "CPU seconds to finish the indexes": broker.cpu_seconds() - started,
            "MiB of log": _mib(data.glob("log/*.log")),
            "MiB of key indexes": _mib(data.glob("index/*.keys")),
        }
        with PopClient(broker.broker_address) as client:
            ways = {
                "by key": lambda number: _query(client, _key(number)),
                "by unique key": lambda number: _query(client, _unique_key(number)),
                "to trace": lambda number: _trace(broker, _key(number)),
            }
            for way, find in ways.items():
                numbers = [0, count - 1, *random.Random(way).sample(range(count), LOOK_UP_COUNT)]
                times_ms = [_time_ms(find, number) for number in numbers]
                figures |= {f"ms {way}, median": statistics.median(times_ms), f"ms {way}, slowest": max(times_ms)}
        return figures | {"peak MiB": broker.private_mib()}


def _key(number):
    return f"order-{number}"


def _unique_key(number):
    return hashlib.md5(b"%d" % number).hexdigest().upper()


def _fill(client, size, count):
    """Each message has a key, a unique key and a tag, as from Apache's client. Returns how many there are."""

    def properties_of(body):
        return f"KEYS\1{_key(int(body))}\2UNIQ_KEY\1{_unique_key(int(body))}\2TAGS\1paid\2"

    queues = range(client.QUEUE_COUNT)
    stored = sum(int(client.ask(Request.GET_MAX_OFFSET, queueId=each).fields["offset"]) for each in queues)
    while stored < count:
        bodies = [(b"%d" % number).ljust(size) for number in range(stored, stored + SEND_COUNT)]
        client.send(bodies, stored // SEND_COUNT % client.QUEUE_COUNT, properties_of)
        stored += SEND_COUNT
    return stored


def _is_indexed(broker):
    """Whether a search for a key that no message has would read next to nothing."""
    page = _trace_page(broker, "none")
    return page["cursor"] is None and page["searched_bytes"] < 2 * 2**20


def _mib(paths):
    return sum(path.stat().st_size for path in paths) / 2**20


def _query(client, key):
    times = {"beginTimestamp": 0, "endTimestamp": 2**62}
    answer = client.ask(Request.QUERY_MESSAGE, allowed=[Response.QUERY_NOT_FOUND], key=key, maxNum=32, **times)
    return [record.body for record in decode_records(answer.body)]


def _trace_page(broker, key):
    request = urllib.request.Request(f"{broker.http_url}/api/trace?key={key}")
    request.add_header("Authorization", "Basic Z3Vlc3Q6Z3Vlc3Q=")
    with urllib.request.urlopen(request) as answer:
        return json.load(answer)


def _trace(broker, key):
    page = _trace_page(broker, key)
    check(page["cursor"] is None, "the trace did not reach the start of the log")
    return [item["body"] for item in page["items"]]


def _time_ms(find, number):
    started = time.perf_counter()
    bodies = find(number)
    seconds = time.perf_counter() - started
    check(list(map(int, bodies)) == [number], f"the look-up of message {number} found {bodies}")
    return 1000 * seconds
