"""The bus on Redis 7: a stream per event type, and on it a consumer group per handler.

    qmesh:{BUS}:events:TYPE             what was published
    qmesh:{BUS}:retries:TYPE@HANDLER    retries and replays, which only that handler reads
    qmesh:{BUS}:later:…                 a sorted set for each of those streams, of the entries that are not yet due
    qmesh:{BUS}:dead                    dead letters
    qmesh:{BUS}:counts:…                how often a worker died while it ran an event

An entry has the field `event`, and `failures` if there were any.
"""
