"""Kills publishers around their commits, and compares the database with the events: `make outbox-kills`.

Each publisher also relays, so a kill can fall between a send and the deletion of its row as well. A publisher tells
when it is about to end a transaction, and is killed at a random time within the next few milliseconds.
"""

import argparse
import collections
import contextlib
import itertools
import multiprocessing
import random
import tempfile
import time

from qmesh.events import EventBus
from tests.interop.outbox.apps import APPS, Rollback, column
from tests.support.postgresql import PostgreSQL
from tests.support.processes import PATIENCE
from tests.support.server import QmeshProcess

KEYS = 3
NUMBERS_PER_PUBLISHER = 1_000_000


def publish_until_killed(library, database, broker, bus_name, first, pipe):
    bus, chance = EventBus(broker, bus_name), random.Random(first)
    app = APPS[library](bus, database)
    bus.start()
    for number in itertools.count(first, 2):
        with app.transaction():
            app.add(number, key=number % KEYS)
            with app.transaction():
                app.add(number + 1, key=(number + 1) % KEYS)
                if chance.random() < 0.3:
                    raise Rollback
            pipe.send(number)
            if chance.random() < 0.3:
                raise Rollback


def kill_one(chance, *arguments):
    """Return the numbers with which the publisher's transactions began."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.interop.outbox.apps", "qmesh.events.backends.rocketmq.backend", "psycopg"])
    ours, theirs = context.Pipe(duplex=False)
    publisher = context.Process(target=publish_until_killed, args=(*arguments, theirs))
    publisher.start()
    theirs.close()
    begun = []
    try:
        for _ in range(chance.randint(1, 30)):
            assert ours.poll(PATIENCE), "the publisher is stuck"
            begun.append(ours.recv())
        time.sleep(chance.choice([0, 0.001, 0.005]) * chance.random())
    finally:
        publisher.kill()
        publisher.join()
    assert publisher.exitcode == -9
    with ours, contextlib.suppress(EOFError):
        while True:
            begun.append(ours.recv())
    return begun


def run(library, database, broker, kills, seed):
    """Raise unless exactly the committed events arrive, each key's in order. Return some counts."""
    chance, received = random.Random(seed), []
    with contextlib.closing(EventBus(broker, f"{library}-{database[:6]}")) as bus:
        bus.handler("added", name="collect", ordered=True)(lambda event: received.append(event.data))
        with contextlib.closing(APPS[library](bus, database)) as app:
            app.create_tables()
            firsts = range(0, kills * NUMBERS_PER_PUBLISHER, NUMBERS_PER_PUBLISHER)
            begun = [kill_one(chance, library, database, broker, bus.name, first) for first in firsts]
            bus.drain(PATIENCE)
    committed = set(column(database, "SELECT n FROM numbers"))
    assert not committed - set(received), f"lost: {sorted(committed - set(received))}"
    assert not set(received) - committed, f"published though rolled back: {sorted(set(received) - committed)}"
    for key in range(KEYS):
        firsts = [number for number in dict.fromkeys(received) if number % KEYS == key]
        assert firsts == sorted(firsts), f"key {key} is out of order"
    return {
        "kills": kills,
        "kills after the last commit": sum(numbers[-1] in committed for numbers in begun),
        "committed": len(committed),
        "rolled back": 2 * sum(map(len, begun)) - len(committed),
        "repeated": len(received) - len(committed),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=70, help="for each of the three libraries on each database")
    parser.add_argument("--seed", type=int, default=random.randrange(2**32))
    parser.add_argument("--library", choices=APPS, action="append")
    options, totals = parser.parse_args(), collections.Counter()
    print("seed", options.seed)
    with PostgreSQL() as postgresql, QmeshProcess(off=["amqp"]) as qmesh, tempfile.TemporaryDirectory() as folder:
        for library in options.library or APPS:
            for database in postgresql.create_database(), f"sqlite:///{folder}/{library}.db":
                counts = run(library, database, qmesh.rocketmq_url, options.kills, options.seed)
                print(library, database.partition(":")[0], counts, flush=True)
                totals.update(counts)
    print("None lost, and none published that was rolled back:", dict(totals))


if __name__ == "__main__":
    main()
