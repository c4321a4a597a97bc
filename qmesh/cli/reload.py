"""`qmesh reload`."""

import click

from qmesh.admin.wording import counted
from qmesh.cli import output
from qmesh.cli.api import Api, path
from qmesh.cli.exits import Exit, Failure
from qmesh.cli.location import with_api
from qmesh.cli.prompts import json_option


@click.command()
@json_option
@with_api
def reload(api: Api, as_json: bool) -> None:
    """Have a broker, or every member of a replica set, read its settings and the files that they name again.

    Exits with 1 if a file is bad, which changes nothing there, and with 5 if settings or definitions are left out.
    """
    reports = api.call("POST", path("reload"))
    if as_json:
        output.show_json(reports)
    else:
        for each in reports:
            if not each["error"]:
                output.say(f"Reloaded {each['node']}. Changed: {', '.join(each['changed']) or 'none'}.")
    if errors := [f"{each['node']} was not reloaded: {each['error']}" for each in reports if each["error"]]:
        raise Failure("; ".join(errors))
    cures = []
    if left := [f"{each['node']} for {', '.join(each['needs_restart'])}" for each in reports if each["needs_restart"]]:
        cures.append(f"restart {', and '.join(left)}")
    if ignored := dict.fromkeys(name for each in reports for name in each["ignored"]):
        cures.append(f"{', '.join(ignored)} in the settings changed no stored user: use `qmesh user`")
    if rows := sum(each["not_imported"] for each in reports):
        cures.append(f"the import left out {counted(rows, 'definition')}: the broker's log says why")
    if cures:
        raise Failure("; ".join(cures), Exit.PARTLY_DONE)
