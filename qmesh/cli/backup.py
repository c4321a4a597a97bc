"""`qmesh backup`."""

import os
import re
import shutil
import tarfile
import tempfile
from collections.abc import Callable
from contextlib import suppress
from http.client import HTTPResponse
from pathlib import Path
from typing import IO, cast

import click

from qmesh import platforms
from qmesh.admin import wording
from qmesh.cli import output
from qmesh.cli.api import Api, path
from qmesh.cli.exits import Exit, Failure
from qmesh.cli.location import with_api
from qmesh.cli.prompts import json_option

_SEGMENT = re.compile(r"log/[0-9]{20}\.log")
_CHUNK_BYTES = 2**18


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, resolve_path=True, path_type=Path))
@json_option
@with_api
def backup(api: Api, folder: Path, as_json: bool) -> None:
    """Copy a running broker, as of one instant, into the new data folder DIR. It needs an administrator.

    DIR appears only once the copy is whole and on disk. To restore it, start a broker with a copy of it as --data.
    """
    try:
        if folder.exists() and (any(folder.iterdir()) or os.path.ismount(folder)):
            raise Failure(f"{folder} is in use: name a new folder, such as one inside it", Exit.MISUSED)
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{folder.name}.partial-", dir=folder.parent) as scratch:
            size = _download(api, Path(scratch))
            with suppress(FileNotFoundError):
                folder.rmdir()  # Windows renames nothing over a folder, even an empty one.
            platforms.retry_while_in_use(lambda: Path(scratch, "data").rename(folder))
        platforms.sync_folder(folder.parent)
    except OSError as error:
        raise Failure(f"cannot write {folder}: {error.strerror}: give a folder with room, that you may write") from None
    text = f"Backed up {wording.size(size)} to {folder}. It holds every message, and the users' secrets."
    output.report(as_json, {"folder": str(folder), "bytes": size}, text)


class _Stream:
    """A response body that raises when it is cut off, which tarfile could otherwise take for the archive's end."""

    def __init__(self, api: Api, response: HTTPResponse, advance: Callable[[int], None]) -> None:
        self._api, self._response, self._advance = api, response, advance

    def read(self, count: int) -> bytes:
        data = self._api.read(self._response, count)
        if not data and self._response.length:
            raise Failure("the backup was cut off, and nothing was kept: see the broker's log", Exit.UNREACHABLE)
        self._advance(len(data))
        return data


def _download(api: Api, scratch: Path) -> int:
    """Fill `scratch/data`. The log goes there last, so what a killed process leaves is no data folder."""
    incoming, data = scratch / "incoming", scratch / "data"
    for folder in (incoming, data):
        folder.mkdir(mode=0o700)
    with api.open("GET", path("backup")) as response:
        if not (size := response.length):
            raise Failure("the backup came without its length, so it can't be checked: ask the broker, not a proxy")
        with output.progress("Backing up", size, in_bytes=True) as advance:
            stream = _Stream(api, response, advance)
            _unpack(stream, incoming)
            while stream.read(_CHUNK_BYTES):
                pass
    platforms.sync_folder(incoming)
    platforms.retry_while_in_use(lambda: incoming.rename(data / "log"))
    platforms.sync_folder(data)
    return size


def _unpack(stream: _Stream, log: Path) -> None:
    try:
        with tarfile.open(fileobj=cast(IO[bytes], stream), mode="r|", bufsize=_CHUNK_BYTES) as archive:
            for member in archive:
                if member.isdir():
                    continue
                if not (member.isfile() and _SEGMENT.fullmatch(member.name)):
                    raise tarfile.TarError(f"it holds {member.name!r}")
                with open(log / Path(member.name).name, "wb", opener=_open_private) as file:
                    shutil.copyfileobj(cast(IO[bytes], archive.extractfile(member)), file, _CHUNK_BYTES)
                    file.flush()
                    platforms.sync_file(file.fileno())
            if not any(log.iterdir()):
                raise tarfile.TarError("it is empty")
    except tarfile.TarError as error:
        raise Failure(f"what came is not a broker's backup ({error}): check --url") from None


def _open_private(name: str, flags: int) -> int:
    return os.open(name, flags, 0o600)
