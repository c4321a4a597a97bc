"""Templates and their filters, which escape clients' text. Jinja2 is imported for the first page."""

from __future__ import annotations

import base64
import functools
import hashlib
import json
import time
from http import HTTPStatus
from importlib import resources
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, urlencode

from qmesh import __version__
from qmesh.admin import wording
from qmesh.admin.errors import HttpError
from qmesh.admin.replies import Reply

if TYPE_CHECKING:
    import jinja2

HTML = "text/html; charset=utf-8"

_UNITS_SECONDS = {"d": 86400, "h": 3600, "min": 60, "s": 1}


def render(template: str, status: int = 200, **values: Any) -> Reply:
    return Reply(_environment().get_template(template).render(values).encode(), HTML, status)


def load_templates() -> None:
    """Do now, on any thread, the importing and compiling that would otherwise hold up the first pages."""
    environment = _environment()
    for name in environment.list_templates():
        environment.get_template(name)
    wording.size(0)  # It imports a library.


def error_page(error: HttpError, **values: Any) -> Reply:
    title = "Not allowed" if error.status == 401 else HTTPStatus(error.status).phrase.capitalize()
    page = render("error.html", title=title, reason=error.reason, **values)
    return Reply(page.body, HTML, error.status, error.headers)


def url(path: str, /, **query: object) -> str:
    """Values that are None are left out."""
    given = {name: value for name, value in query.items() if value is not None}
    return f"{path}?{urlencode(given, quote_via=quote)}" if given else path


@functools.cache
def static_file(name: str) -> bytes:
    return (resources.files(__package__) / "static" / name).read_bytes()


@functools.cache
def _static_url(name: str) -> str:
    return url(f"/static/{name}", v=hashlib.sha256(static_file(name)).hexdigest()[:12])


@functools.cache
def _environment() -> jinja2.Environment:
    import jinja2
    from markupsafe import Markup

    def printable(value: object) -> object:
        """Applied to all that a template writes, so that no control character can hide or reorder text."""
        return wording.escaped(value) if isinstance(value, str) and not isinstance(value, Markup) else value

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("qmesh.admin.console"),
        autoescape=True,
        finalize=printable,
        undefined=jinja2.StrictUndefined,
        auto_reload=False,
        lstrip_blocks=True,
    )
    environment.globals.update(url=url, static_url=_static_url, version=__version__, zone=lambda: time.strftime("%Z"))
    environment.filters.update(
        counted=wording.counted,
        size=wording.size,
        moment=wording.moment,
        clock=lambda epoch_ms: time.strftime("%H:%M", time.localtime(epoch_ms / 1000)),
        number=_number,
        short=_short,
        duration=_duration,
        age=lambda seconds: "\N{EN DASH}" if seconds is None else _duration(seconds * 1000),
        sentence=lambda text: f"{text[:1].upper()}{text[1:]}.",
        text=lambda value: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False),
        multiline=lambda text: Markup.escape(_multiline(text)),
        hexadecimal=_hexadecimal,
    )
    return environment


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{round(value, 1):g}"


def _short(value: float) -> str:
    """A number, shortened to fit a chart's axis."""
    for suffix, unit in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if value >= unit:
            return f"{value / unit:g}{suffix}"
    return f"{value:g}"


def _duration(milliseconds: float) -> str:
    """A duration in its two largest units."""
    parts, rest = list[str](), max(int(milliseconds / 1000), 0)
    for unit, seconds in _UNITS_SECONDS.items():
        count, rest = divmod(rest, seconds)
        if count or parts:
            parts.append(f"{count:,} {unit}" if count else "")
    return " ".join(parts[:2]).strip() or "0 s"


def _multiline(text: str) -> str:
    """For a `<pre>`: line breaks and tabs are kept, and other control characters become escapes."""
    return "\n".join(map(wording.escaped, text.replace("\r\n", "\n").expandtabs(4).split("\n")))


def _hexadecimal(in_base64: str, bytes_max: int) -> str:
    data = base64.b64decode(in_base64)[:bytes_max]
    return "\n".join(data[at : at + 16].hex(" ") for at in range(0, len(data), 16))
