"""What the test kit costs: loading its pytest plugin, a process's first broker, later ones, a reset and an advance.

Each run is a new process that has imported pytest, as a test run has. CPU time counts all threads.
"""

import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

from benchmarks.measure import Bar, Result, parser_for, report

BROKERS = 50
FIRST_BROKER_MS_MAX = 250
RESET_MS_MAX = 5


def timed(action):
    """Milliseconds of CPU time and of real time."""
    cpu, real = time.process_time(), time.perf_counter()
    action()
    return 1000 * (time.process_time() - cpu), 1000 * (time.perf_counter() - real)


def medians(pairs):
    return [statistics.median(column) for column in zip(*pairs, strict=True)]


def measure():
    figures = {"importing pytest, for scale": timed(lambda: importlib.import_module("pytest"))}
    figures["loading the plugin"] = timed(lambda: importlib.import_module("qmesh.testing.plugin"))
    brokers = []

    def start():
        from qmesh.testing import TemporaryBroker

        brokers.append(TemporaryBroker().start())

    figures["first broker, with imports"] = timed(start)
    brokers.pop().stop()
    steps = {
        "later broker": start,
        "advance by a year": lambda: brokers[0].advance(365 * 86_400),
        "restart": lambda: brokers[0].restart(),
        "stop": lambda: brokers.pop().stop(),
    }
    rounds = [{name: timed(step) for name, step in steps.items()} for _ in range(BROKERS)]
    figures |= {name: medians(each[name] for each in rounds) for name in steps}
    return figures | {"reset": measure_reset()}


def measure_reset():
    """Of a broker with two clients, ten queues of ten messages, a topic with ten, and ten delayed ones."""
    from qmesh import Message, Producer, amqp_connect
    from qmesh.testing import TemporaryBroker

    with TemporaryBroker() as broker, amqp_connect(broker.amqp_url) as amqp, Producer(broker.rocketmq_url) as producer:
        queues, times = [f"queue-{number}" for number in range(10)], []
        for name in queues:
            amqp.declare_queue(name)
        for _ in range(20):
            sends = [amqp.publish_async("", name, b"x" * 100) for name in queues * 10]
            sends += [producer.send_async(Message("orders", "x", delay=delay)) for delay in [None, 3600] * 10]
            for each in sends:
                each.result()
            times.append(timed(broker.reset))
        return medians(times)


def results(arguments=None):
    rounds = parser_for(__doc__, rounds=5).parse_args(arguments).rounds
    command = [sys.executable, "-c", "import json, benchmarks.fixture as f; print(json.dumps(f.measure()))"]
    with tempfile.TemporaryDirectory() as cache:  # A first run, not counted, compiles the bytecode, as pip does.
        environment = os.environ | {"PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
        _, *runs = [json.loads(subprocess.check_output(command, env=environment)) for _ in range(1 + rounds)]
    table = {
        name: dict(zip(("cpu_ms", "real_ms"), medians(run[name] for run in runs), strict=True)) for name in runs[0]
    }
    bars = [
        Bar(
            "A process's first broker, ms", table["first broker, with imports"]["real_ms"], at_most=FIRST_BROKER_MS_MAX
        ),
        Bar("A reset, ms", table["reset"]["real_ms"], at_most=RESET_MS_MAX),
    ]
    yield Result("fixture", f"the test kit, median of {rounds} processes", table, bars)


if __name__ == "__main__":
    report(results())
