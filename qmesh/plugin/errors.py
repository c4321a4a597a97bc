"""Why a broker does not start. Each message is one line that names the cause and the cure."""


class StartupError(Exception):
    """The broker cannot start: a port is taken, the data folder is in use, or the like."""


class OptionError(StartupError, ValueError):
    """A setting is unknown, or its value makes no sense."""
