"""Makes the core's definitions and the store's streams agree again, after some of their records were lost."""

from collections.abc import Iterator

from qmesh.broker.broker import SYSTEM_STREAM_NAMES, SYSTEM_STREAMS, VIRTUAL_HOSTS
from qmesh.broker.commits import COMMITS
from qmesh.broker.groups.leases import LEASE_PAGES
from qmesh.broker.groups.pop_queue import POP_OFFSETS
from qmesh.broker.host_settings import HOST_SETTINGS
from qmesh.broker.messages.values import pack_table
from qmesh.broker.policies import POLICIES
from qmesh.broker.routing.topology import BINDINGS, BUILT_IN_EXCHANGES, EXCHANGES
from qmesh.broker.store import Stream
from qmesh.broker.store.state import StoreState
from qmesh.broker.store.tables import Tables
from qmesh.broker.topics.half_messages import HALF_MESSAGES
from qmesh.broker.topics.topic import CURSORS
from qmesh.broker.topics.topics import TOPICS
from qmesh.broker.virtual_host import QUEUES, QueueRow
from qmesh.topic_names import TOPIC_HOST, TOPIC_PREFIX


def reconcile(state: StoreState) -> list[str]:
    """Change a state so that the core can open it. Returns a line for each change that an operator should know of."""
    tables = Tables(state.tables)
    for stream_id, name in enumerate(SYSTEM_STREAM_NAMES, 1):
        tables[SYSTEM_STREAMS].setdefault((name,), stream_id)
    owners = stream_owners(tables)
    for stream_id in owners.keys() - state.streams.keys():
        state.streams[stream_id] = Stream(stream_id, durable=True)
        state.next_stream_id = max(state.next_stream_id, stream_id + 1)
    for host, *_ in [*tables[QUEUES], *tables[EXCHANGES], *tables[POLICIES], *tables[HOST_SETTINGS]]:
        tables[VIRTUAL_HOSTS][host,] = None
    # A lost lease would be a lost message. So popping groups go on from their oldest unacknowledged one.
    tables[LEASE_PAGES].clear()
    tables[POP_OFFSETS].clear()
    return [
        *_adopt_streams(state, tables, owners),
        *_reconcile_bindings(tables),
        *_reconcile_cursors(state, tables),
        *_reconcile_half_messages(state, tables),
    ]


def stream_owners(tables: Tables) -> dict[int, str]:
    """A description of each stream that is in use, by id."""
    owners = {stream_id: f"the {name}" for (name,), stream_id in tables[SYSTEM_STREAMS].items()}
    for (host, name), queue in tables[QUEUES].items():
        owners |= dict.fromkeys(queue.stream_ids, f"queue {name!r} in vhost {host!r}")
    for (name,), topic in tables[TOPICS].items():
        owners |= {stream_id: f"queue {index} of topic {name!r}" for index, stream_id in enumerate(topic.stream_ids)}
    owners |= {stream_id: f"a commit in vhost {row.virtual_host!r}" for (stream_id,), row in tables[COMMITS].items()}
    return owners


def _adopt_streams(state: StoreState, tables: Tables, owners: dict[int, str]) -> Iterator[str]:
    queues = tables[QUEUES]
    for stream in [stream for stream in state.streams.values() if stream.id not in owners]:
        if not stream.live_count:
            del state.streams[stream.id]
            continue
        name = f"recovered-{stream.id}"
        while ("/", name) in queues:
            name += "-again"
        queues["/", name] = QueueRow(False, pack_table({}), [stream.id])
        yield f"the definition of a queue or topic; its {stream.live_count} messages go to queue {name!r} in vhost '/'"


def _reconcile_bindings(tables: Tables) -> Iterator[str]:
    exchanges = {
        *tables[EXCHANGES],
        *((TOPIC_HOST, TOPIC_PREFIX + name) for (name,) in tables[TOPICS]),
    }

    def is_exchange(host: str, name: str) -> bool:
        return name in BUILT_IN_EXCHANGES or (host, name) in exchanges

    bindings = tables[BINDINGS]
    for key in list(bindings):
        host, source, to_exchange, name, _, _ = key
        arrives = is_exchange(host, name) if to_exchange else (host, name) in tables[QUEUES]
        if not (arrives and is_exchange(host, source)):
            del bindings[key]
            yield f"the binding from {source!r} to {name!r} in vhost {host!r}, since one of the two is gone"


def _reconcile_cursors(state: StoreState, tables: Tables) -> Iterator[str]:
    cursors, topics = tables[CURSORS], tables[TOPICS]
    for (name, group, index), offset in list(cursors.items()):
        stream_ids = topics[name,].stream_ids if (name,) in topics else []
        if index < len(stream_ids):
            stream = state.streams[stream_ids[index]]
            stream.next_offset = max(stream.next_offset, offset)  # or the group would skip new messages
        else:
            del cursors[name, group, index]
            yield f"the offset of group {group!r} in queue {index} of topic {name!r}, since that queue is gone"


def _reconcile_half_messages(state: StoreState, tables: Tables) -> Iterator[str]:
    stream = state.streams[tables[SYSTEM_STREAMS]["half messages",]]
    halves = tables[HALF_MESSAGES]
    for key in [key for key, half in halves.items() if not stream.is_live(half.offset)]:
        del halves[key]
    unknown = set(stream.live_offsets(0, stream.live_count)) - {half.offset for half in halves.values()}
    for offset in unknown:
        state.settle(stream, [offset, offset + 1])
    if unknown:
        yield f"the producers and topics of {len(unknown)} half messages, which are therefore rolled back"
