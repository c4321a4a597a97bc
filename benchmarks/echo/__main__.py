"""Frames per server CPU-second of docs/examples/echo.tac, beside Netty and plain Twisted: `python -m benchmarks.echo`.

Every server has one worker loop and is warmed up first. "unbatched" is the example with one event for each frame.
"""

import argparse
import contextlib
import functools
import sys
from pathlib import Path

from benchmarks.echo.load import CONNECTIONS, FRAME_BYTES, measure
from benchmarks.measure import alternate, print_table
from tests.support import maven
from tests.support.processes import ServerProcess, free_port

HERE = Path(__file__).parent
NETTY = "io.netty:netty-codec:4.1.118.Final"
BARS = {64: 0.9, 1: 0.45}


def make_servers():
    classpath = maven.compile_driver(maven.resolve(NETTY), HERE / "NettyEcho.java")
    twistd = Path(sys.executable).with_name("twistd")
    commands = {
        "qmesh": lambda port: [twistd, "-ny", HERE.parents[1] / "docs/examples/echo.tac"],
        "qmesh, unbatched": lambda port: [sys.executable, HERE / "servers.py", "unbatched", port],
        "Twisted": lambda port: [sys.executable, HERE / "servers.py", "twisted", port],
        "Netty": lambda port: maven.java_command(
            classpath, "NettyEcho", port, properties={"io.netty.leakDetection.level": "disabled"}, options=()
        ),
    }
    for name, command in commands.items():
        port = free_port()
        yield name, ServerProcess(command(port), ports=[port], env={"ECHO_PORT": port, "ECHO_WORKERS": 1})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3, help="of each run")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--warm-up", type=float, default=10, help="seconds for the JVM's compiler, at each window")
    arguments = parser.parse_args()
    with contextlib.ExitStack() as stack:
        servers = {name: stack.enter_context(server) for name, server in make_servers()}
        for in_flight, bar in BARS.items():
            for name, server in servers.items():
                measure(server, in_flight, arguments.warm_up if name == "Netty" else 0.5)
            runs = {
                name: functools.partial(measure, server, in_flight, arguments.seconds)
                for name, server in servers.items()
            }
            results = alternate(runs, arguments.rounds)
            for figures in results.values():
                figures["x Netty"] = figures["frames/CPU-s"] / results["Netty"]["frames/CPU-s"]
            print(f"\n{CONNECTIONS} connections, {FRAME_BYTES}-byte frames, {in_flight} in flight (aim: {bar} x Netty)")
            print_table(results)


if __name__ == "__main__":
    main()
