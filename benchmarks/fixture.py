"""What the test kit costs: loading its pytest plugin, a process's first broker, later ones, and a year's advance.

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

from benchmarks.measure import Result, parser_for, report

BROKERS = 50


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
    return figures | {name: medians(each[name] for each in rounds) for name in steps}


def results(arguments=None):
    rounds = parser_for(__doc__, rounds=5).parse_args(arguments).rounds
    command = [sys.executable, "-c", "import json, benchmarks.fixture as f; print(json.dumps(f.measure()))"]
    with tempfile.TemporaryDirectory() as cache:  # A first run, not counted, compiles the bytecode, as pip does.
        environment = os.environ | {"PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
        _, *runs = [json.loads(subprocess.check_output(command, env=environment)) for _ in range(1 + rounds)]
    table = {
        name: dict(zip(("cpu_ms", "real_ms"), medians(run[name] for run in runs), strict=True)) for name in runs[0]
    }
    yield Result("fixture", f"the test kit, median of {rounds} processes", table)


if __name__ == "__main__":
    report(results())
