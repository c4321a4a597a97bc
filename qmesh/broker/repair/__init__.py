"""Checks and repairs the data folder of a broker that isn't running. Both block, and raise `StoreError` or `OSError`.

`salvage` finds the sound records of one segment, and `survey` works out from them what the store still holds.
`reconcile` makes the core's definitions agree with that, and `rebuild` writes the result.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import attrs

from qmesh.broker.repair.rebuild import rebuild
from qmesh.broker.repair.reconcile import reconcile, stream_owners
from qmesh.broker.repair.survey import Survey, Track, take_survey
from qmesh.broker.store import IDisk
from qmesh.broker.store.restore import raise_offset_floor
from qmesh.broker.store.tables import Tables

_RANGES_SHOWN = 10


@attrs.frozen
class Report:
    message_count: int
    """How many messages can be read. One that is in several queues counts for each."""
    torn_bytes: int
    """The size of a last write that a crash interrupted. It was never acknowledged, and is no damage."""
    damage: list[str]
    losses: list[str]
    """What a repair can't bring back. Damage to what nobody needs any more loses nothing."""

    def lines(self) -> list[str]:
        return [*(f"Damaged: {each}" for each in self.damage), *(f"Lost: {each}" for each in self.losses)]


def verify(disk: IDisk, track: Track = lambda names, _: names) -> Report:
    """Check a store by reading every record. It changes nothing."""
    with _surveyed(disk, track) as (_, report):
        return report


def repair(disk: IDisk, track: Track = lambda names, _: names, wall_clock: Callable[[], float] = time.time) -> Report:
    """Leave a store that opens and holds all that could be read. A sound one is left as it is."""
    with _surveyed(disk, track) as (survey, report):
        if report.damage:
            if survey.lost_changes:  # which may have been the last messages of any partition
                raise_offset_floor(survey.state, Tables(survey.state.tables), wall_clock())
            rebuild(disk, survey, "".join(f"{line}\n" for line in report.lines()), track)
        return report


@contextmanager
def _surveyed(disk: IDisk, track: Track) -> Iterator[tuple[Survey, Report]]:
    disk.lock()
    try:
        survey = take_survey(disk, track)
        reconciled = reconcile(survey.state)
        owners = stream_owners(Tables(survey.state.tables))
        losses = [
            *(_describe(offsets, owners.get(key, "an unknown queue or topic")) for key, offsets in survey.lost.items()),
            *(f"any messages, acknowledgements and definitions in {where}" for where in survey.lost_changes),
            *reconciled,
        ]
        message_count = sum(stream.live_count for stream in survey.state.streams.values())
        yield survey, Report(message_count, len(survey.torn or ()), survey.damage, losses)
    finally:
        disk.unlock()


def _describe(lost: list[range], owner: str) -> str:
    shown = [f"{each.start}" if len(each) == 1 else f"{each.start} to {each[-1]}" for each in lost[:_RANGES_SHOWN]]
    more = " and others" if len(lost) > _RANGES_SHOWN else ""
    return f"{sum(map(len, lost))} of the messages in {owner} (offsets {', '.join(shown)}{more})"
