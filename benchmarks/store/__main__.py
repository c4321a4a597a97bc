"""Measure the store in a real `twistd -n qmesh` process with default settings, on loopback."""

import argparse

from benchmarks.measure import Bar, Result, report
from benchmarks.store.backlog import queued, timers
from benchmarks.store.full import full
from benchmarks.store.keys import keys
from benchmarks.store.space import space

MEANINGS = {
    "count": "messages",
    "size": "body bytes",
    "gib": "of bodies in all",
    "mib": "the file system's size",
    "folder": "a data folder to fill once and keep",
}
BOUNDS = {
    "queued": {"peak MiB": 150, "seconds from restart": 3},
    "small": {"peak MiB": 250, "seconds from restart": 3},
    "timers": {"peak MiB": 150, "seconds from restart until a message": 3},
    "keys": {"ms by": 50, "ms to trace": 50, "peak MiB": 250},
    "space": {"folder MiB 30 s later": 300},
}
"""The most that a figure may be, by how its name starts."""


def results(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="name", required=True)

    def command(name, function, about, **defaults):
        sub = commands.add_parser(name, help=about, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
        sub.set_defaults(function=function)
        for option, default in defaults.items():
            sub.add_argument(f"--{option}", type=type(default), default=default, help=MEANINGS[option])
        return sub

    command("queued", queued, "memory and restart with a million messages of 1 KiB", count=1_000_000, size=1024)
    command("small", queued, "the same with ten million of 100 bytes", count=10_000_000, size=100)
    command("timers", timers, "the same with a million delayed messages", count=1_000_000, size=1024)
    command("keys", keys, "look-ups by key among ten million messages", count=10_000_000, size=100, folder="")
    command("space", space, "the data folder's size after 5 GiB of traffic", gib=5.0, size=1024).add_argument(
        "--backlog", action="store_true", help="publish everything before consuming"
    )
    command("full", full, "four ways to fill a small file system; needs root", mib=256).add_argument(
        "--file-system", choices=["tmpfs", "ext4"], default="tmpfs", help="ext4 is on a loop device"
    )
    options = vars(parser.parse_args(arguments))
    name, function = options.pop("name"), options.pop("function")
    figures = function(**options)
    bars = [
        Bar(f"{what} ({name})", value, at_most=bound)
        for start, bound in BOUNDS.get(name, {}).items()
        for what, value in figures.items()
        if what.startswith(start)
    ]
    about = ", ".join(f"{option} {value}" for option, value in options.items())
    yield Result(name, about, {what: {"measured": value} for what, value in figures.items()}, bars)


if __name__ == "__main__":
    report(results())
