"""Secrets in the environment, where `NAME_FILE` may name a file that holds what `NAME` would."""

from collections.abc import Mapping
from pathlib import Path

FILE_SUFFIX = "_FILE"
FILE_BYTES_MAX = 2**20


def secret_in(environment: Mapping[str, str], variable: str) -> str | None:
    """Raises `ValueError`, whose text holds neither the secret nor the path, which may be a misplaced secret."""
    label = variable + FILE_SUFFIX
    if not (path := environment.get(label)):
        return environment.get(variable) or None
    if environment.get(variable):
        raise ValueError(f"{variable} and {label} are both set: keep one")
    try:
        with Path(path).open("rb") as file:
            content = file.read(FILE_BYTES_MAX + 1)
    except OSError as error:
        raise ValueError(f"{label}: cannot read that file: {error.strerror}: check its path and owner") from None
    if len(content) > FILE_BYTES_MAX:
        raise ValueError(f"{label}: the file is over 1 MiB: name the one that holds the secret")
    try:
        secret = content.decode("utf-8-sig").strip(" \t\r\n")  # on Windows, `echo` leaves a space
    except UnicodeDecodeError:
        secret = "\0"
    if "\0" in secret:
        raise ValueError(f"{label}: the file is not UTF-8: save it in that encoding")
    if not secret:
        raise ValueError(f"{label}: the file is empty: write the secret in it")
    if "\n" in secret or "\r" in secret:
        raise ValueError(f"{label}: the file has several lines: leave only the secret in it")
    return secret
