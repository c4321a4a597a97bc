"""Where a server's settings come from: flags, `QMESH_*` variables and a TOML file."""

import difflib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from twisted.logger import Logger

from qmesh.plugin import OptionError, Role, Setting
from qmesh.secret_files import FILE_SUFFIX, secret_in
from qmesh.service.options import SETTINGS, BrokerOptions, parse_settings, settings_for

VARIABLE_PREFIX = "QMESH_"
CONFIG_VARIABLE = "QMESH_CONFIG"
CONFIG_BYTES_MAX = 2**20

# The command's and Kubernetes's own. Looking for them among the installed plugins would slow the start.
_OTHER_VARIABLE = re.compile(
    r"QMESH_(CONFIG|URL|((SET_|SOURCE_)?PASSWORD|(SET|SIGNING)_KEY)(_FILE)?"
    r"|(\w+_)?(SERVICE_(HOST|PORT\w*)|PORT_\d+_\w+)|PORT)"
)
_log = Logger()


def server_options(
    role: Role, flags: Mapping[str, Any], environment: Mapping[str, str], config: str | None
) -> BrokerOptions:
    """Flags win over variables, and variables over the file.

    Settings that `role` has no use for are checked and left out, so one file can serve a whole cluster.
    """
    config = config or environment.get(CONFIG_VARIABLE)
    chosen: dict[str, Any] = {
        name: setting.server_default for name, setting in SETTINGS.items() if setting.server_default
    }
    chosen |= _from_file(config) if config else {}
    chosen |= _from_environment(environment)
    declared = settings_for([*chosen, *flags])
    chosen |= {name: declared[name].parse(value, declared[name].flag) for name, value in flags.items()}
    return BrokerOptions(**{name: value for name, value in chosen.items() if role in declared[name].roles})


def _from_file(path: str) -> dict[str, Any]:
    import tomllib

    try:
        with Path(path).open("rb") as file:
            content = file.read(CONFIG_BYTES_MAX + 1)
    except OSError as error:
        raise OptionError(f"cannot read {path}: {error.strerror}: give --config a readable TOML file") from None
    if len(content) > CONFIG_BYTES_MAX:
        raise OptionError(f"{path} is over 1 MiB: give --config the TOML file of settings")
    try:
        written = tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise OptionError(f"{path} is not UTF-8: save it in that encoding") from None
    except (ValueError, RecursionError) as error:
        raise OptionError(f'{path} is not TOML: {error}: write lines like data = "/var/lib/qmesh"') from None
    return parse_settings(written, path)


def _from_environment(environment: Mapping[str, str]) -> dict[str, Any]:
    variables = {
        variable.removeprefix(VARIABLE_PREFIX).lower(): variable
        for variable, value in environment.items()
        if variable.startswith(VARIABLE_PREFIX) and value and not _OTHER_VARIABLE.fullmatch(variable)
    }
    # A built-in secret's file is known without a search for plugins.
    parsed, declared = {}, settings_for([name for name in variables if not _secret_of_file(name, SETTINGS)])
    for name, variable in variables.items():
        if name not in declared and (secret := _secret_of_file(name, declared)):
            try:
                parsed[secret.name] = secret.parse(secret_in(environment, variable[: -len(FILE_SUFFIX)]), variable)
            except ValueError as error:
                raise OptionError(str(error)) from None
        elif name in declared:
            parsed[name] = declared[name].parse(environment[variable], variable)
        elif nearest := difflib.get_close_matches(name, declared, 1, cutoff=0.75):
            # Not an error: Kubernetes makes up variables for any service whose name begins with qmesh.
            meant = VARIABLE_PREFIX + nearest[0].upper()
            _log.warn("{variable} is not a setting: did you mean {meant}?", variable=variable, meant=meant)
    return parsed


def _secret_of_file(name: str, declared: Mapping[str, Setting]) -> Setting | None:
    """For `admin_password_file`, the setting `admin_password`."""
    setting = declared.get(name.removesuffix(FILE_SUFFIX.lower()))
    return setting if setting and setting.is_secret and setting.name != name else None
