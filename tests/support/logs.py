"""What is logged while a test runs."""

from twisted.logger import formatEvent, globalLogPublisher


def capture_log(case):
    """A list that gains each line until the test `case` ends."""
    lines = []

    def observe(event):
        lines.append(formatEvent(event))

    globalLogPublisher.addObserver(observe)
    case.addCleanup(globalLogPublisher.removeObserver, observe)
    return lines
