"""Reads what a broker holds, by name, and changes none of it. Run these on the core's loop."""

import sys
from collections.abc import Iterable
from operator import attrgetter

from qmesh.broker import Broker, NeutralMessage, NotFoundError
from qmesh.broker.deferreds import result_of
from qmesh.broker.inspection import messages_in
from qmesh.broker.runtime.timers import unwrap

_ALL = sys.maxsize  # The simulated disk is the bound.
_NAMES_SHOWN_MAX = 20


async def of_queue(core: Broker, name: str, virtual_host: str) -> list[NeutralMessage]:
    queues = core.virtual_host(virtual_host).queues
    if name not in queues:
        raise _not_found("queue", name, queues)
    return await messages_in(core, queues[name], _ALL)


async def of_topic(core: Broker, name: str) -> list[NeutralMessage]:
    if (topic := core.topics.get(name)) is None:
        raise _not_found("topic", name, (each.name for each in core.topics))
    return await messages_in(core, topic, _ALL)


async def of_timers(core: Broker) -> list[NeutralMessage]:
    stream = core.timers.stream
    entries = await result_of(core.store.read, stream, stream.live_offsets(stream.first_offset, _ALL), _ALL)
    envelopes = sorted((envelope for _, envelope in entries), key=attrgetter("time_ms"))
    return [core.codecs.decode(unwrap(envelope)[1]) for envelope in envelopes]


def _not_found(kind: str, name: str, names: Iterable[str]) -> NotFoundError:
    known = sorted(map(repr, names))
    shown = ", ".join(known[:_NAMES_SHOWN_MAX]) + ", ..." * (len(known) > _NAMES_SHOWN_MAX)
    return NotFoundError(f"there is no {kind} {name!r}: " + (f"the {kind}s are {shown}" if known else "make it first"))
