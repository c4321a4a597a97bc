"""Exit statuses, and the error that ends a command with one."""

import enum
from typing import IO, Any

import click

from qmesh.admin.wording import escaped


class Exit(enum.IntEnum):
    FAILED = 1
    MISUSED = 2
    UNREACHABLE = 3
    DENIED = 4
    PARTLY_DONE = 5
    INTERRUPTED = 130
    PIPE_CLOSED = 141


class Failure(click.ClickException):
    """Ends a command with one line on stderr. The text is escaped, since it may quote a broker or a client."""

    def __init__(self, text: str, status: Exit = Exit.FAILED) -> None:
        super().__init__(text)
        self.status = self.exit_code = status  # type: ignore[misc]

    def show(self, file: IO[Any] | None = None) -> None:
        click.echo(f"qmesh: {escaped(self.message)}", file, err=True)
