"""Reading the fields of a form."""

from collections.abc import Mapping

from qmesh.admin.errors import bad_request
from qmesh.admin.wording import json_or_text

Form = Mapping[str, str]


def required(form: Form, name: str) -> str:
    """A name, without the spaces that a paste leaves around it."""
    if not (text := form.get(name, "").strip()):
        raise bad_request(f"the form gives no {name}: fill that in")
    return text


def whole_number(form: Form, name: str, default: int) -> int:
    text = form.get(name, "").strip() or str(default)
    if not (text.isascii() and text.isdigit() and len(text) < 15):
        raise bad_request(f"{name} is {text[:40]!r}: give a whole number")
    return int(text)


def multiline(form: Form, name: str) -> str:
    """A browser sends each line break as CRLF, whatever was typed."""
    return form.get(name, "").replace("\r\n", "\n")


def pairs(form: Form, name: str) -> dict[str, str]:
    """A field with one `name=value` on each line."""
    found = {}
    for line in filter(str.strip, multiline(form, name).split("\n")):
        key, equals, value = line.partition("=")
        if not (equals and key.strip()):
            raise bad_request(f"the line {line[:60]!r} in the {name} can't be read: write name=value")
        found[key.strip()] = value.strip()
    return found


def table(form: Form, name: str) -> dict[str, object]:
    """`pairs`, in which a value that is JSON counts as such, as it does for the command."""
    return {key: json_or_text(value) for key, value in pairs(form, name).items()}
