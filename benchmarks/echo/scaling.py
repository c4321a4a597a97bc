"""Two loops against one on a CPU-bound handler: `python -m benchmarks.echo.scaling [--python FREE_THREADED_PYTHON]`.

The interpreter must have qmesh's dependencies. It needs two idle cores: "cores used" shows whether it had them.
"""

import argparse
import functools
import sys
from pathlib import Path

from benchmarks.echo.load import measure
from benchmarks.measure import alternate, print_table
from tests.support.processes import ServerProcess, free_port, run

HERE = Path(__file__).parent


def run_once(python, loops, seconds):
    port = free_port()
    command = [python, HERE / "servers.py", "busy", port, loops]
    with ServerProcess(command, ports=[port], env={"PYTHONPATH": HERE.parents[1]}) as server:
        measure(server, 1, 0.5)
        return measure(server, 1, seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--seconds", type=float, default=4, help="of each run")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    runs = {
        name: functools.partial(run_once, arguments.python, loops, arguments.seconds)
        for name, loops in (("one loop", 1), ("two loops", 2))
    }
    results = alternate(runs, arguments.rounds)
    for figures in results.values():
        figures["cores used"] = figures["frames/s"] / figures["frames/CPU-s"]
        figures["x one loop"] = figures["frames/s"] / results["one loop"]["frames/s"]
    print(run(arguments.python, "-VV").strip(), "(aim: 1.7 x without the GIL)")
    print_table(results)


if __name__ == "__main__":
    main()
