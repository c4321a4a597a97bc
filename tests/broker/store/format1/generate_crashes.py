"""Writes `crashes.msgpack.xz`: folders that the simulation of store format 1 left, with what its model knew of each.

Run it as `generate.py` says.
"""

import lzma
from contextlib import suppress
from pathlib import Path

import attrs
from msgspec import msgpack

from qmesh.broker.store.segments import FORMAT_VERSION, HEADER_BYTES, read_header, segment_names
from tests.broker.store.simulation import run

FOLDER_COUNT = 12
folders = []


class Saved(BaseException):
    pass


def save_or_boot(simulation, faulty, boot=run.Simulation.boot):
    """Save the first folder past the middle of a run that can't be taken for a backup."""
    disk, model = simulation.disk, simulation.model
    if len(simulation.actions) < run.ACTION_COUNT // 2:
        files, last = disk.contents(), read_header(disk, segment_names(disk)[-1])
        if files[last.name].count(last.salt, HEADER_BYTES) > 1:
            folders.append([files, model.acknowledged, list(model._steps), attrs.asdict(simulation.world)])
            raise Saved
    boot(simulation, faulty)


if __name__ == "__main__":
    assert FORMAT_VERSION == 1
    run.Simulation.boot, seed = save_or_boot, 0
    while len(folders) < FOLDER_COUNT:
        with suppress(Saved):
            run.simulate(seed := seed + 1)
    Path(__file__).with_name("crashes.msgpack.xz").write_bytes(lzma.compress(msgpack.encode(folders)))
