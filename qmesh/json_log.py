"""The log as one JSON object on each line."""

import json
import re
from datetime import UTC, datetime
from typing import IO, Any

from twisted.logger import FileLogObserver, LogEvent, LogLevel, formatEvent

_FIELD = re.compile(r"{(\w+)[}!:]")


def json_observer(file: IO[Any]) -> FileLogObserver:
    return FileLogObserver(file, _as_line)


def _as_line(event: LogEvent) -> str:
    """Only values that the message shows become fields, so this tells nothing that the text log hides."""
    line = {
        "time": datetime.fromtimestamp(event["log_time"], UTC).isoformat(timespec="milliseconds"),
        "level": event.get("log_level", LogLevel.info).name,
        "logger": event.get("log_namespace", ""),
        "message": formatEvent(event),
    }
    if (failure := event.get("log_failure")) is not None:
        line["traceback"] = failure.getTraceback()
    for name in _FIELD.findall(str(event.get("log_format"))):
        if isinstance(value := event.get(name), str | int):
            line.setdefault(name, value)
    return json.dumps(line) + "\n"
