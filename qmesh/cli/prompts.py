"""Prompts on the terminal, and the flags and variables that replace them in a script."""

import os
import sys

import click

from qmesh.admin.wording import escaped
from qmesh.cli.exits import Exit, Failure
from qmesh.secret_files import secret_in

SECRET_LENGTH_MAX = 4096

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
yes_option = click.option("--yes", "-y", is_flag=True, help="Don't ask first. Needed where there is no terminal.")


def has_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def confirm(yes: bool, action: str) -> None:
    """Return only if the user wants to do `action`, as in "delete the queue 'jobs'"."""
    if yes:
        return
    if not has_terminal():
        raise Failure(f"this would {action}: add --yes, since there is no terminal to ask on", Exit.MISUSED)
    if not click.confirm(escaped(f"{action[0].upper()}{action[1:]}?"), err=True):
        raise Failure("nothing was changed")


def known_secret(what: str, variable: str) -> str:
    """Get a secret to log in with. Stdin is left alone, as it may hold the command's input."""
    if secret := _from_environment(variable):
        return secret
    if not has_terminal():
        raise Failure(f"the {what} is needed: set {variable}, since there is no terminal to ask on", Exit.MISUSED)
    return str(click.prompt(escaped(f"The {what}"), hide_input=True, err=True))


def new_secret(what: str, variable: str) -> str:
    """Get a secret to set: from the variable, or else typed twice, or else the first line of stdin."""
    if not (secret := _from_environment(variable)):
        if has_terminal():
            secret = click.prompt(escaped(f"The {what}"), hide_input=True, confirmation_prompt="Again", err=True)
        else:
            line = sys.stdin.buffer.readline(SECRET_LENGTH_MAX + 1)
            secret = line.decode("utf-8-sig", "surrogateescape").rstrip("\r\n")
    if not secret:
        raise Failure(f"the {what} is empty: give it on stdin, or in {variable}", Exit.MISUSED)
    if len(secret) > SECRET_LENGTH_MAX or not secret.isprintable():
        raise Failure(f"the {what} must be UTF-8 text of at most {SECRET_LENGTH_MAX} characters", Exit.MISUSED)
    return secret


def _from_environment(variable: str) -> str:
    try:
        return secret_in(os.environ, variable) or ""
    except ValueError as error:
        raise Failure(str(error), Exit.MISUSED) from None
