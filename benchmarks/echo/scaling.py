"""Two loops against one on a CPU-bound handler: `python -m benchmarks.echo.scaling [--python FREE_THREADED_PYTHON]`.

The interpreter must have qmesh's dependencies. It needs two idle cores: "cores used" shows whether it had them.
"""

import functools
import sys
from pathlib import Path

from benchmarks.echo.load import measure
from benchmarks.measure import Bar, Result, alternate, parser_for, report
from tests.support.processes import ServerProcess, free_port, run

HERE = Path(__file__).parent
GAIN_WITHOUT_GIL_MIN = 1.7


def run_once(python, loops, seconds):
    port = free_port()
    command = [python, HERE / "servers.py", "busy", port, loops]
    with ServerProcess(command, ports=[port], env={"PYTHONPATH": HERE.parents[1]}) as server:
        measure(server, 1, 0.5)
        return measure(server, 1, seconds)


def results(arguments=None):
    parser = parser_for(__doc__, rounds=3)
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--seconds", type=float, default=4, help="of each run")
    options = parser.parse_args(arguments)
    runs = {
        name: functools.partial(run_once, options.python, loops, options.seconds)
        for name, loops in (("one loop", 1), ("two loops", 2))
    }
    table = alternate(runs, options.rounds)
    for figures in table.values():
        figures["cores used"] = figures["frames/s"] / figures["frames/CPU-s"]
    version, gain = run(options.python, "-VV").strip(), table["two loops"]["frames/s"] / table["one loop"]["frames/s"]
    at_least = GAIN_WITHOUT_GIL_MIN if "free-threading" in version else None
    yield Result("scaling", version, table, [Bar("Two loops to one on a CPU-bound handler", gain, at_least=at_least)])


if __name__ == "__main__":
    report(results())
