"""Data folders that the last release of store format 1 wrote."""

import lzma
import tarfile
from functools import cache
from pathlib import Path

from msgspec import Raw, msgpack

from qmesh.testing import SimulatedDisk


@cache
def _files():
    with tarfile.open(Path(__file__).with_name("folders.tar.xz")) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


@cache
def _crashes():
    return msgpack.decode(lzma.decompress(Path(__file__).with_name("crashes.msgpack.xz").read_bytes()), type=list[Raw])


def pick_crash(random):
    """The files of a simulated run, its acknowledged facts, the steps since, and the fields of its `World`."""
    return msgpack.decode(random.choice(_crashes()))


def disk_with(folder, seed=0):
    """The folder is "clean", "crashed" or "backup"."""
    disk = SimulatedDisk(seed=seed)
    for name, data in _files().items():
        if name.startswith(f"{folder}/"):
            disk.plant(name.removeprefix(f"{folder}/"), data)
    return disk
