"""What the benchmarks share: alternating runs, medians and a table."""

import statistics
import sys
from collections import defaultdict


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
