"""`qmesh doctor`."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

import click

from qmesh.admin import wording
from qmesh.cli import output
from qmesh.cli.location import AMQP, DEFAULT_URL, HTTP, ROCKETMQ, URL_VARIABLE, Location, ca_option
from qmesh.cli.prompts import json_option

if TYPE_CHECKING:
    from qmesh.cli.diagnostics import Step


@click.command(context_settings={"show_default": True})
@click.argument("url", envvar=URL_VARIABLE, default=DEFAULT_URL)
@click.option("--topic", metavar="NAME", help="With rocketmq://, check this topic's route.")
@click.option("--timeout", type=click.IntRange(1, 600), default=5, metavar="SECONDS", help="For each step.")
@ca_option
@json_option
def doctor(url: str, topic: str | None, timeout: int, ca: str | None, as_json: bool) -> None:
    """Connect as a client would, one step at a time, and name the step that fails and its cure.

    URL begins with rocketmq://, amqp:// or http://, or their TLS forms rocketmqs://, amqps:// and https://. Run it
    where the client runs. It changes nothing.
    """
    from qmesh.cli.diagnostics import Diagnostics

    location = Location.given(url, ca, (*ROCKETMQ, *AMQP, *HTTP))
    if topic is not None and location.scheme not in ROCKETMQ:
        raise click.UsageError("--topic needs a rocketmq:// URL.")
    diagnostics = Diagnostics(location, timeout, lambda steps: None if as_json else _show_last(steps))
    diagnostics.run(topic)
    if as_json:
        output.show_json({"ok": not diagnostics.status, "steps": [vars(step) for step in diagnostics.steps]})
    elif failed := [f"{step.step} at {step.server}" for step in diagnostics.steps if not step.ok]:
        output.say()
        output.say(f"Failed: {'; '.join(failed)}.")
    else:
        output.say()
        output.say(f"A client can use {location}.")
    sys.exit(diagnostics.status)


def _show_last(steps: list[Step]) -> None:
    step = steps[-1]
    if len(steps) == 1 or steps[-2].server != step.server:
        click.secho(wording.escaped(step.server), bold=True)
    click.secho("  ok    " if step.ok else "  FAIL  ", fg="green" if step.ok else "red", nl=False)
    output.say(f"{step.step:<9} {step.detail}")
    if step.cure:
        output.say(f"        {'cure':<9} {step.cure}", "yellow")
