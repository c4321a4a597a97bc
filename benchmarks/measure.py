"""What the benchmarks share: alternating runs, medians, bars and tables."""

import argparse
import statistics
import sys
import time
from collections import defaultdict

import msgspec

from tests.support.processes import cpu_seconds

QUIET_SHARE = 0.1
"""Of a core. A server that uses less has finished what a run left it to do."""


class Bar(msgspec.Struct):
    """A figure, and the bound that it should keep. With neither bound it is only shown."""

    what: str
    value: float
    at_least: float | None = None
    at_most: float | None = None
    peer: str | None = None
    """Set where the value is qmesh's figure divided by this peer's. Such bars are charted."""

    @property
    def is_missed(self):
        too_low = self.at_least is not None and self.value < self.at_least
        return too_low or (self.at_most is not None and self.value > self.at_most)

    def __str__(self):
        shown = f"{self.what}: {_format(self.value)}" + (f" times {self.peer}" if self.peer else "")
        if self.at_least is None and self.at_most is None:
            return f"        {shown}"
        bound = f"at most {self.at_most:g}" if self.at_least is None else f"at least {self.at_least:g}"
        return f"{'MISSED' if self.is_missed else 'met':8}{shown} (bar: {bound})"


class Result(msgspec.Struct):
    """What one benchmark found. `table` is `{row: {column: number}}`."""

    name: str
    about: str
    table: dict[str, dict[str, float]]
    bars: list[Bar] = []

    def show(self):
        print(f"\n## {self.name}: {self.about}\n")
        print_table(self.table)
        print("", *self.bars, sep="\n", flush=True)


def report(results):
    """Show each result as it comes, and exit with status 1 if a bar is missed."""
    missed = False
    for result in results:
        result.show()
        missed |= any(bar.is_missed for bar in result.bars)
    sys.exit(int(missed))


def parser_for(description, rounds=None):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    if rounds:
        parser.add_argument("--rounds", type=int, default=rounds, help="runs of each contender")
    return parser


def alternate(contenders, rounds):
    """Run each contender in turn, `rounds` times over, so that a noisy moment falls on all alike.

    `contenders` maps a name to a function that makes one run and returns a dict of figures. The result maps each name
    to the median of each figure. Single runs are shown on standard error as they finish.
    """
    runs = defaultdict(list)
    for number in range(1, rounds + 1):
        for name, run in contenders.items():
            figures = run()
            runs[name].append(figures)
            shown = ", ".join(f"{figure} {_format(value)}" for figure, value in figures.items())
            print(f"round {number}, {name}: {shown}", file=sys.stderr)
    return {
        name: {figure: statistics.median(run[figure] for run in its_runs) for figure in its_runs[0]}
        for name, its_runs in runs.items()
    }


def percentiles_ms(seconds, label):
    ordered = sorted(seconds)
    return {f"{label}_p{rank}_ms": round(ordered[len(ordered) * rank // 100] * 1000, 3) for rank in (50, 99)}


def wait_until_quiet(pid, patience=3.0, step=0.25):
    """Let a server finish its work in the background, which would else slow the next contender."""
    deadline = time.monotonic() + patience
    while time.monotonic() < deadline:
        before = cpu_seconds(pid)
        time.sleep(step)
        if cpu_seconds(pid) - before < step * QUIET_SHARE:
            return


def print_table(results):
    """Print `{row: {column: number}}` as a Markdown table."""
    columns = list(dict.fromkeys(column for figures in results.values() for column in figures))
    rows = [["", *columns]]
    rows += [[name, *(_format(figures.get(column)) for column in columns)] for name, figures in results.items()]
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    for name, *cells in rows:
        print("|", " | ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]), "|")


def _format(value):
    if value is None:
        return ""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
