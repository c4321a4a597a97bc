"""Segments, records and indexes as read from a damaged disk.

Random bytes would get no further than the first checksum, so the input is a list of injuries to a real store. A broker
must then refuse the disk, or deliver only what was published, in order and once. After a repair it must start.
"""

import functools
import random
import struct
from unittest.mock import patch

from qmesh.broker import BrokerSettings, MemoryDisk
from qmesh.broker.repair import repair, verify
from qmesh.broker.store import StoreError
from tests.broker.harness import CoreTestCase, body_of, numbered
from tests.fuzz.harness import Parser, Target

BODIES = numbered(24, size=100)
INJURIES_MAX = 8
_INJURY = struct.Struct(">BBHBBH")  # kind, file, place, size, and another file and place


class Core(CoreTestCase):
    settings = BrokerSettings(segment_bytes=1500, cache_bytes=500)

    def __init__(self, disk):
        super().__init__()
        self.make_disk = lambda: disk
        self.setUp()

    def readable_bodies(self, name):
        answers = []
        while None not in answers:
            count = len(answers)
            self.host.queues[name].get(
                lambda delivery: answers.append(delivery and body_of(delivery.message)), lambda _: answers.append(None)
            )
            self.pump()
            assert len(answers) == count + 1, "a read must get one answer"
        return answers[:-1]


@functools.cache
def sound_files():
    with patch("os.urandom", random.Random(0).randbytes):
        core = Core(MemoryDisk())
        core.declare()
        for index, body in enumerate(BODIES):
            core.publish(body)
            if index % 5 == 4:
                core.host.queues["q"].settle([core.get()])
        core.declare("later")
        core.stop()
    files = sorted(core.disk.files.items())
    return {name: bytes(file.data) for name, file in files if name.startswith(("log/", "index/"))}


def damaged_disk(data):
    files = dict(sound_files())
    names = list(files)
    for at in range(0, len(data) - _INJURY.size + 1, _INJURY.size)[:INJURIES_MAX]:
        kind, file, place, size, other_file, other_place = _INJURY.unpack_from(data, at)
        name, other = names[file % len(names)], sound_files()[names[other_file % len(names)]]
        old = files.pop(name, b"")
        place %= len(old) + 1
        written = [data[at + 5 : at + 6], bytes(size), data[at : at + size], other[other_place % len(other) :][:size]]
        outcomes = [*(old[:place] + new + old[place + len(new) :] for new in written), old[:place], other, None]
        if (outcome := outcomes[kind % len(outcomes)]) is not None:
            files[name] = outcome
    disk = MemoryDisk()
    for name, content in files.items():
        disk.create(name).append(content)
    return disk


def start_and_read(disk):
    core = Core(disk)
    if "q" in core.host.queues:
        bodies = core.readable_bodies("q")
        assert bodies == [body for body in BODIES if body in bodies]


def repair_and_read(disk):
    repair(disk)
    try:
        assert not verify(disk).damage
        start_and_read(disk)
    except StoreError as error:
        raise AssertionError("a repaired store can't be used") from error


def sample_injuries(chance):
    return [chance.randbytes(count * _INJURY.size) for count in (0, 1, 1, 1, 2, 2, 3)]


TARGET = Target(
    Parser(lambda data: start_and_read(damaged_disk(data)), StoreError, sample_injuries),
    Parser(lambda data: repair_and_read(damaged_disk(data)), StoreError, sample_injuries),
)
