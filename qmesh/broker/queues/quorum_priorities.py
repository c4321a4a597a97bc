"""The two priorities of RabbitMQ 4.2's quorum queues: normal and high.

Such a queue starts with one backlog, and gets the second with its first message of high priority.
"""

from qmesh.broker.queues.backlog import Backlog

NORMAL_PRIORITY_MAX = 4
_HIGH_TURNS = 2  # for each turn of the normal priority


def next_backlog(high: Backlog, normal: Backlog) -> Backlog:
    """Where the next message comes from while both have some, or whose head must be loaded before that is known."""
    if high.has_requeued or normal.has_requeued:
        return high if high.has_requeued else normal
    if (high.taken_count + normal.taken_count) % (_HIGH_TURNS + 1) < _HIGH_TURNS:
        return high
    high_position, normal_position = high.head_position(), normal.head_position()
    if high_position is None or normal_position is None:
        return high if high_position is None else normal
    return high if high_position < normal_position else normal  # a normal message never overtakes a high one
