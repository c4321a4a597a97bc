"""Where settings come from: flags, `QMESH_*` variables, a TOML file, or the query of a `vm://` URL."""

import difflib
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from twisted.logger import Logger

from qmesh.service import values
from qmesh.service.errors import OptionError
from qmesh.service.options import SETTINGS, BrokerOptions, Role

VARIABLE_PREFIX = "QMESH_"
CONFIG_VARIABLE = "QMESH_CONFIG"
CONFIG_BYTES_MAX = 2**20

_log = Logger()


def server_options(
    role: Role, flags: Mapping[str, Any], environment: Mapping[str, str], config: str | None
) -> BrokerOptions:
    """Flags win over variables, and variables over the file.

    Settings that `role` has no use for are checked and left out, so one file can serve a whole cluster.
    """
    config = config or environment.get(CONFIG_VARIABLE)
    chosen = {name: setting.server_default for name, setting in SETTINGS.items() if setting.server_default}
    chosen |= _from_file(config) if config else {}
    chosen |= _from_environment(environment)
    chosen |= {name: SETTINGS[name].parse(value, SETTINGS[name].flag) for name, value in flags.items()}
    return BrokerOptions(**{name: value for name, value in chosen.items() if role in SETTINGS[name].roles})


def parse_settings(written: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """Check and convert settings that people wrote."""
    parsed = {}
    for key, value in written.items():
        name = values.key(key)
        if name not in SETTINGS:
            nearest = _nearest(name, cutoff=0.6)
            cure = f"did you mean {nearest}?" if nearest else f"the settings are {', '.join(SETTINGS)}"
            raise OptionError(f"{origin}: there is no setting {key!r}: {cure}")
        if name in parsed:
            raise OptionError(f"{origin}: {name} is set twice: keep one")
        parsed[name] = SETTINGS[name].parse(value, f"{origin}: {name}")
    return parsed


def _from_file(path: str) -> dict[str, Any]:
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
    parsed = {}
    for variable, value in environment.items():
        if not variable.startswith(VARIABLE_PREFIX) or variable == CONFIG_VARIABLE or not value:
            continue
        name = variable.removeprefix(VARIABLE_PREFIX).lower()
        if name in SETTINGS:
            parsed[name] = SETTINGS[name].parse(value, variable)
        elif nearest := _nearest(name, cutoff=0.75):
            # Not an error: Kubernetes makes up QMESH_* variables for any service of that name.
            meant = VARIABLE_PREFIX + nearest.upper()
            _log.warn("{variable} is not a setting: did you mean {meant}?", variable=variable, meant=meant)
    return parsed


def _nearest(name: str, cutoff: float) -> str | None:
    return next(iter(difflib.get_close_matches(name, SETTINGS, 1, cutoff)), None)
