"""What a client did and saw, and the check of it.

Each line is an event, a message's id and, for a topic, its queue and offset. The events are `sent`, `confirmed`, and
the names of the readers. Every attempt to send has a new id.
"""

from collections import Counter, defaultdict

LIVE, LATE = "consumed", "kept"
"""One reader consumes during the faults. The other starts after them, so a quick delivery can't hide a loss."""


def record(*words):
    with open("history", "a") as history:
        history.write(" ".join(map(str, words)) + "\n")


class History:
    def __init__(self, text, readers=(LIVE, LATE)):
        self._readers = readers
        self.ids = defaultdict(list)
        self._ids_at = defaultdict(set)
        for line in text.split("\n")[:-1]:
            event, message, *place = line.split()
            self.ids[event].append(message)
            if place:
                self._ids_at[":".join(place)].add(message)

    def violations(self):
        sent, confirmed, late = set(self.ids["sent"]), set(self.ids["confirmed"]), self.ids[LATE]
        found = {
            "offsets that changed their message": {place for place, ids in self._ids_at.items() if len(ids) > 1},
        }
        for reader in self._readers:
            found[f"confirmed, but not {reader}"] = confirmed - set(self.ids[reader])
            found[f"{reader}, but never sent"] = set(self.ids[reader]) - sent
        found["stored twice"] = {message for message, count in Counter(late).items() if count > 1}
        problems = [f"{what}: {len(which)}, such as {min(which)}" for what, which in found.items() if which]
        return problems if confirmed else ["nothing was confirmed", *problems]

    def __str__(self):
        return ", ".join(f"{len(self.ids[event])} {event}" for event in ("sent", "confirmed", *self._readers))
