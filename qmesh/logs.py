"""Loggers for the parts that run inside users' programs, where messages and tracebacks hold users' text.

They are the standard library's. Twisted's shows a plain script nothing, while these reach stderr, and twistd logs that.
"""

import logging
import traceback

LINE_LENGTH_MAX = 2000


def get_logger(name: str) -> logging.Logger:
    """A logger whose records are escaped, so that users' text can't steer a terminal or forge a log line."""
    logger = logging.getLogger(name)
    logger.addFilter(_make_plain)
    return logger


def quoted(text: object) -> str:
    """A peer's text, escaped and cut short, for an error or a log line."""
    return repr(str(text)[:300])


def _make_plain(record: logging.LogRecord) -> bool:
    message = record.getMessage()
    if (plain := _plain(message)) != message:
        record.msg, record.args = plain, ()
    if record.exc_info:
        # Formatters prefer this text, and error trackers still find the exception itself.
        record.exc_text = _plain("".join(traceback.format_exception(*record.exc_info)).rstrip("\n"))
    return True


def _plain(text: str) -> str:
    return "\n  ".join(map(_plain_line, text.split("\n")))


def _plain_line(line: str) -> str:
    if len(line) > LINE_LENGTH_MAX:
        line = line[:LINE_LENGTH_MAX] + "..."
    return line if line.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)
