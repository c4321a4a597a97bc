"""`qmesh verify` and `qmesh repair`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import click

from qmesh.cli.exits import Exit, Failure
from qmesh.cli.output import progress_bars
from qmesh.cli.parameters import check_data_folder

if TYPE_CHECKING:
    from qmesh.broker.repair import Report

_folder = click.argument("folder", metavar="DIR", type=click.Path(exists=True, file_okay=False, path_type=Path))


@click.command()
@_folder
def verify(folder: Path) -> None:
    """Check every record in the data folder of a stopped broker, changing none.

    Exits with 0 if the store is sound, 1 if it is damaged, and 2 if it could not be checked.
    """
    from qmesh.broker import repair as checks

    report = _run(checks.verify, folder)
    if report.damage:
        click.echo(f"The store is damaged. `qmesh repair` would keep {report.message_count:,} messages.")
        sys.exit(1)


@click.command()
@_folder
def repair(folder: Path) -> None:
    """Salvage every readable record in the data folder of a stopped broker.

    The damaged files and a report are kept in DIR/aside. If it is interrupted, run it again.

    Exits with 0 if nothing was lost, 1 if the store is repaired but something was or may have been lost, and 2 if it
    could not be repaired.
    """
    from qmesh.broker import repair as checks

    report = _run(checks.repair, folder)
    if report.damage:
        click.echo(
            f"The store is repaired and holds {report.message_count:,} messages. "
            f"{'What was lost is listed above' if report.losses else 'Nothing was lost'}. "
            f"The damaged files and this report are in {folder / 'aside'}."
        )
        sys.exit(1 if report.losses else 0)


def _run(check: Callable[..., Report], folder: Path) -> Report:
    from qmesh.broker import FileDisk, StoreError

    check_data_folder(folder)
    try:
        with progress_bars() as progress:
            report = check(FileDisk(folder), lambda names, doing: progress.track(names, description=doing))
    except (StoreError, OSError) as error:
        raise Failure(str(error), Exit.MISUSED) from error
    except KeyboardInterrupt:
        raise Failure("interrupted, which does no harm: run it again", Exit.MISUSED) from None
    for line in report.lines():
        click.echo(line)
    if not report.damage:
        if report.torn_bytes:
            click.echo(f"The next start will cut {report.torn_bytes:,} bytes of an unfinished, unacknowledged write.")
        click.echo(f"The store is sound and holds {report.message_count:,} messages.")
    return report
