"""Works out how to make a follower's segments the same as the leader's.

A follower that is in sync must be able to lead after every step. So its uncommitted tail goes first, then the older
files change, on which newer records may rely, and only then does the log grow. Files whose positions overlap, such as
a packed segment and those that it replaces, change together.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence

import attrs

from qmesh.broker.store.segments import Segment
from qmesh.replication.messages import SegmentFile, Truncate


@attrs.frozen
class Replacement:
    """Files to copy, and those that go once they are in place. Both are listed newest first."""

    copy: list[SegmentFile]
    delete: list[Segment]


@attrs.frozen
class Extension:
    file: SegmentFile
    place: int


Change = Truncate | Replacement | Extension


def plan_catch_up(leader: Sequence[SegmentFile], follower: Mapping[int, SegmentFile]) -> list[Change]:
    """Two files with one name and salt had one writer, so the shorter is the beginning of the longer."""
    shared, anchor = _shared(leader, follower)
    intact = {file.segment for file in shared if _is_intact(follower[file.segment.base], file.size)}
    if anchor is None:
        return [*_replacements(leader, follower, intact)]

    base, theirs = anchor.segment.base, follower[anchor.segment.base]
    kept = {file.segment for file in shared}
    tail = [follower[each].segment for each in sorted(follower, reverse=True) if each > base]
    tail = [segment for segment in tail if segment not in kept]
    changes: list[Change] = []
    if tail or theirs.size > anchor.size:
        changes.append(Truncate(tail, anchor.segment, min(theirs.size, anchor.size)))
    if not theirs.is_damaged:
        intact.add(anchor.segment)
    rest = {each: file for each, file in follower.items() if file.segment not in tail}
    replacements = _replacements(leader, rest, intact)
    newer = [each for each in replacements if each.copy and each.copy[-1].segment.base > base]
    changes += [each for each in replacements if each not in newer]
    if theirs.size < anchor.size and not theirs.is_damaged:
        changes.append(Extension(anchor, theirs.size))
    return [*changes, *newer]


def plan_compaction(leader: Sequence[SegmentFile], follower: Mapping[int, SegmentFile]) -> list[Change]:
    """For a follower that takes the log's steps, so that only the closed segments can differ."""
    *closed, last = leader
    theirs = {base: file for base, file in follower.items() if base < last.segment.base}
    return [*_replacements(closed, theirs, {file.segment for file in theirs.values() if not file.is_damaged})]


def cut_short(
    leader: Sequence[SegmentFile], follower: Mapping[int, SegmentFile], epoch_starts: Collection[int]
) -> dict[int, int]:
    """The leader's closed files that have lost their ends, which no checksum shows: their true sizes, by base.

    A follower's copy may rightly be longer only past the position at which a later epoch began.
    """
    sizes = {}
    for ours in _shared(leader[:-1], follower)[0]:
        base, theirs = ours.segment.base, follower[ours.segment.base]
        if ours.size < theirs.size and not theirs.is_damaged:
            ends = [] if ours.segment.packed else [start - base for start in epoch_starts if start > base]
            if ours.size < (size := min([theirs.size, *ends])):
                sizes[base] = size
    return sizes


def bytes_to_copy(changes: Sequence[Change]) -> int:
    copied = sum(file.size for each in changes if isinstance(each, Replacement) for file in each.copy)
    return copied + sum(each.file.size - each.place for each in changes if isinstance(each, Extension))


def _shared(
    leader: Sequence[SegmentFile], follower: Mapping[int, SegmentFile]
) -> tuple[list[SegmentFile], SegmentFile | None]:
    """The leader's files that the follower has too, and the anchor: the only one whose copies may differ in size."""
    shared = [file for file in leader if file.segment.base in follower]
    shared = [file for file in shared if follower[file.segment.base].segment == file.segment]
    return shared, next((file for file in reversed(shared) if not file.segment.packed), None)


def _is_intact(file: SegmentFile, size: int) -> bool:
    return file.size == size and not file.is_damaged


def _replacements(
    leader: Sequence[SegmentFile], follower: Mapping[int, SegmentFile], intact: set[Segment]
) -> list[Replacement]:
    """Those that only delete come first, since they make room. The rest are in the order of the log."""
    missing = [file for file in leader if file.segment not in intact]
    wanted = {file.segment for file in leader}
    extra = [file for file in follower.values() if file.segment not in wanted]
    replacements = []
    for group in _overlapping(missing + extra):
        copy = [file for file in reversed(group) if file.segment in wanted]
        overwritten = {file.segment.base for file in copy}
        delete = [file.segment for file in reversed(group) if file.segment.base not in overwritten]
        replacements.append(Replacement(copy, delete))
    return sorted(replacements, key=lambda each: bool(each.copy))


def _overlapping(files: list[SegmentFile]) -> Iterator[list[SegmentFile]]:
    group: list[SegmentFile] = []
    end = 0
    for file in sorted(files, key=lambda each: each.segment.base):
        if group and file.segment.base >= end:
            yield group
            group = []
        group.append(file)
        end = max(end, file.segment.end, file.segment.base + 1)
    if group:
        yield group
