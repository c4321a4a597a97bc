"""The chaos test's checker finds each kind of violation."""

import pytest

from tests.interop.replication.chaos.history import History

SOUND = """\
sent 1
confirmed 1 0 0
consumed 1 0 0
consumed 1 0 0
sent 2
sent 3
consumed 3 0 1
kept 1 0 0
kept 3 0 1
"""


def test_a_redelivery_an_unconfirmed_message_and_half_a_line_are_allowed():
    assert History(SOUND + "confirmed 2").violations() == []


@pytest.mark.parametrize(
    ("history", "violation"),
    [
        (SOUND.replace("kept 1 0 0\n", ""), "confirmed, but not kept: 1, such as 1"),
        (SOUND.replace("consumed 1 0 0\n", ""), "confirmed, but not consumed: 1, such as 1"),
        (SOUND.replace("kept 3", "kept 2"), "offsets that changed their message: 1, such as 0:1"),
        (SOUND + "consumed 4 0 2\n", "consumed, but never sent: 1, such as 4"),
        (SOUND + "kept 3 0 2\n", "stored twice: 1, such as 3"),
        ("sent 1\n", "nothing was confirmed"),
    ],
)
def test_a_violation_is_named(history, violation):
    assert History(history).violations() == [violation]
