"""The topics, groups, tags and properties in which an event bus keeps its events. Buses and the broker share these."""

import hashlib
import re
from typing import Final

import attrs

# Tags of our own have an @, which no event type has.
TIMER_NOTICE: Final = "@promise"
MARKER: Final = "@marker"
LETTER: Final = "@letter"
TOMBSTONE: Final = "@tombstone"
CRASH_COUNT: Final = "@note"

ABOUT: Final = "qmesh.about"
"""The property of a dead letter that holds its handler, type, attempts and error, as JSON."""
COUNT: Final = "qmesh.count"
DUE_MS: Final = "qmesh.due"
FAILURES: Final = "qmesh.failures"
TIMER: Final = "qmesh.timer"
TIMER_TAG: Final = "qmesh.tag"

DEAD_TOPIC_PREFIX: Final = "qmesh-dead-"

_FRAME = re.compile(r'^  File "[^\n]*\n(?:[ \t][^\n]*\n)*', re.MULTILINE)


@attrs.frozen
class BusNames:
    bus: str

    @property
    def events_topic(self) -> str:
        return f"qmesh-events-{self.bus}"

    @property
    def later_topic(self) -> str:
        return f"qmesh-later-{self.bus}"

    @property
    def dead_topic(self) -> str:
        """Also the name of the group whose offsets keep the dead letters."""
        return DEAD_TOPIC_PREFIX + self.bus

    def group(self, handler: str, event_type: str) -> str:
        """A subscription's consumer group: unique by its digest, and within the 120 characters that brokers allow.

        It begins with the bus's name, so that one permission covers a bus.
        """
        words = f"{self.bus} {handler} {event_type}"
        readable = re.sub(r"[^A-Za-z0-9_]", "-", f"{handler} {event_type}")
        return f"{self.bus}-{readable[len(self.bus) - 99 :]}-{hashlib.sha256(words.encode()).hexdigest()[:16]}"

    def lock_group(self, handler: str) -> str:
        """The group in which the workers of an ordered handler divide and lock the queues. It stores no offsets."""
        return self.group(handler, "@locks")

    def retry_tag(self, handler: str, event_type: str) -> str:
        """The tag of the retries and replays that only this subscription reads."""
        return f"@{self.group(handler, event_type)}"


def reason_of(error: str) -> str:
    """The exception's name and text, from the end of a dead letter's traceback."""
    return _FRAME.split(error)[-1].removeprefix("qmesh.handler_errors.")
