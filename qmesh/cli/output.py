"""What commands print. Results go to stdout, and remarks and progress to stderr.

Names and bodies come from clients, so all text passes through `plain`, and none is read as Rich's markup.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from rich.console import Console
    from rich.progress import Progress
    from rich.table import Table
    from rich.text import Text

Item = Mapping[str, Any]
Columns = Mapping[str, Callable[[Item], object]]
"""How to fill each column, by its heading."""

ROWS_PER_TABLE = 500
"""A longer list is printed as it arrives, in several tables."""

_UNFOLDED_WIDTH = 100_000


def plain(text: str) -> str:
    """One line that can't steer a terminal: whatever isn't printable is written as an escape."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def say(text: str = "", colour: str | None = None) -> None:
    click.echo(click.style(plain(text), fg=colour) if colour else plain(text))


def remark(text: str) -> None:
    click.echo(plain(text), err=True)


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
    rest = iter(items)
    if not (page := list(itertools.islice(rest, ROWS_PER_TABLE))):
        remark(if_empty)
    while page:
        _show_table(list(columns), [[fill(item) for fill in columns.values()] for item in page])
        page = list(itertools.islice(rest, ROWS_PER_TABLE))


def show_facts(facts: Iterable[tuple[str, object]]) -> None:
    from rich.table import Table

    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for label, value in facts:
        table.add_row(_cell(label), _cell(value))
    _print(table)


@contextlib.contextmanager
def progress(doing: str, total: int | None, in_bytes: bool = False) -> Iterator[Callable[..., None]]:
    """A bar, if stderr is a terminal. Call what it gives with each amount done, and what is left if that is news."""

    def advance(amount: int, left: int | None = None) -> None:
        bar.update(task, advance=amount, total=None if left is None else bar.tasks[0].completed + amount + left)

    with _bar(in_bytes) as bar:
        task = bar.add_task(doing, total=total)
        yield advance


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def size(count: float) -> str:
    from rich.filesize import decimal

    return decimal(int(count))


def moment(epoch_ms: float | None) -> str:
    """In local time."""
    if epoch_ms is None:
        return ""
    try:
        return datetime.fromtimestamp(epoch_ms / 1000).isoformat(" ", "seconds")
    except (OverflowError, ValueError, OSError):  # A client chooses when its message is due.
        return f"{epoch_ms} ms after 1970"


def _show_json_array(items: Iterable[Item]) -> None:
    """An array that a failure cuts short is left open, so that no script takes it for the whole."""
    before = "[\n"
    for item in items:
        click.echo(before + json.dumps(item), nl=False)
        before = ",\n"
    click.echo("[]" if before == "[\n" else "\n]")


def _show_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    from rich.table import Table

    table = Table(box=None, pad_edge=False)
    for heading, values in zip(headings, zip(*rows, strict=True), strict=True):
        is_numeric = any(isinstance(value, int) for value in values)
        table.add_column(heading, justify="right" if is_numeric else "left", no_wrap=is_numeric, overflow="fold")
    for row in rows:
        table.add_row(*map(_cell, row))
    _print(table)


def _cell(value: object) -> Text:
    from rich.text import Text

    return Text(f"{value:,}" if isinstance(value, int) else plain("" if value is None else str(value)))


def _print(table: Table) -> None:
    """Only a terminal has a width to fold at: in a pipe, a row is a line."""
    console = _console(width=None if sys.stdout.isatty() else _UNFOLDED_WIDTH)
    with console.capture() as captured:
        console.print(table)
    click.echo("\n".join(line.rstrip() for line in captured.get().splitlines()))


def _console(**options: Any) -> Console:
    from rich.console import Console

    return Console(markup=False, emoji=False, highlight=False, **options)


def _bar(in_bytes: bool) -> Progress:
    from rich import progress as parts

    amounts = [parts.DownloadColumn(), parts.TransferSpeedColumn()] if in_bytes else [parts.MofNCompleteColumn()]
    return parts.Progress(
        parts.TextColumn("{task.description}", markup=False),
        parts.BarColumn(),
        *amounts,
        parts.TimeRemainingColumn(),
        console=_console(stderr=True),
        disable=not sys.stderr.isatty(),
        transient=True,
        redirect_stdout=False,
    )
