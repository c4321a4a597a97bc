"""What commands print. Results go to stdout, and remarks and progress to stderr.

Names and bodies come from clients, so all text passes through `escaped`.
A row is always one line. Rich draws only the progress bars: its tables take a millisecond for each row.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import click

from qmesh.admin.wording import escaped

if TYPE_CHECKING:
    from rich.progress import Progress

Item = Mapping[str, Any]
Columns = Mapping[str, Callable[[Item], object]]
"""How to fill each column, by its heading."""

ROWS_PER_PRINT = 500
"""A longer list is printed as it arrives, so its columns may widen on the way."""


def say(text: str = "", colour: str | None = None) -> None:
    click.echo(click.style(escaped(text), fg=colour) if colour else escaped(text))


def remark(text: str) -> None:
    click.echo(escaped(text), err=True)


def show_json(value: object) -> None:
    click.echo(json.dumps(value))


def report(as_json: bool, value: object, text: str) -> None:
    """The outcome of a change, for a script or for a person."""
    if as_json:
        show_json(value)
    else:
        say(text)


def show_list(as_json: bool, items: Iterable[Item], columns: Columns, if_empty: str) -> None:
    if as_json:
        _show_json_array(items)
        return
    rows = ([fill(item) for fill in columns.values()] for item in items)
    if not (page := list(itertools.islice(rows, ROWS_PER_PRINT))):
        remark(if_empty)
        return
    table = _Table([any(isinstance(value, int) for value in values) for values in zip(*page, strict=True)])
    headings, *lines = table.lines([list(columns), *page])
    click.echo(click.style(headings, bold=True) if sys.stdout.isatty() else headings)
    while lines:
        click.echo("\n".join(lines))
        lines = table.lines(itertools.islice(rows, ROWS_PER_PRINT))


def show_facts(facts: Iterable[tuple[str, object]]) -> None:
    click.echo("\n".join(_Table([False, False]).lines(facts)))


@contextlib.contextmanager
def progress(doing: str, total: int | None, in_bytes: bool = False) -> Iterator[Callable[..., None]]:
    """A bar, if stderr is a terminal. Call what it gives with each amount done, and what is left if that is news."""

    def advance(amount: int, left: int | None = None) -> None:
        bar.update(task, advance=amount, total=None if left is None else bar.tasks[0].completed + amount + left)

    with progress_bars(in_bytes) as bar:
        task = bar.add_task(doing, total=total)
        yield advance


def progress_bars(in_bytes: bool = False) -> Progress:
    from rich import progress as parts
    from rich.console import Console

    amounts = [parts.DownloadColumn(), parts.TransferSpeedColumn()] if in_bytes else [parts.MofNCompleteColumn()]
    return parts.Progress(
        parts.TextColumn("{task.description}", markup=False),
        parts.BarColumn(),
        *amounts,
        parts.TimeRemainingColumn(),
        console=Console(stderr=True),
        disable=not sys.stderr.isatty(),
        transient=True,
        redirect_stdout=False,
    )


def _show_json_array(items: Iterable[Item]) -> None:
    """An array that a failure cuts short is left open, so that no script takes it for the whole."""
    before = "[\n"
    for item in items:
        click.echo(before + json.dumps(item), nl=False)
        before = ",\n"
    click.echo("[]" if before == "[\n" else "\n]")


class _Table:
    def __init__(self, is_numeric: Sequence[bool]) -> None:
        self._is_numeric = is_numeric
        self._widths = [0] * len(is_numeric)

    def lines(self, rows: Iterable[Sequence[object]]) -> list[str]:
        texts = [[_text_of(value) for value in row] for row in rows]
        for row in texts:
            self._widths = list(map(max, self._widths, map(_width_of, row)))
        return ["  ".join(map(_padded, row, self._widths, self._is_numeric)).rstrip() for row in texts]


def _text_of(value: object) -> str:
    return f"{value:,}" if isinstance(value, int) else escaped("" if value is None else str(value))


def _width_of(text: str) -> int:
    if text.isascii():
        return len(text)

    from rich.cells import cell_len

    return cell_len(text)


def _padded(text: str, width: int, is_numeric: bool) -> str:
    padding = " " * (width - _width_of(text))
    return padding + text if is_numeric else text + padding
