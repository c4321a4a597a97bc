"""What is logged while a test runs."""

from twisted.logger import formatEvent, globalLogPublisher


def capture_log(case, namespace=None):
    """A list that gains each line until the test `case` ends. With a `namespace`, only that logger's."""
    lines = []

    def observe(event):
        if namespace in (None, event.get("log_namespace")):
            lines.append(formatEvent(event))

    globalLogPublisher.addObserver(observe)
    case.addCleanup(globalLogPublisher.removeObserver, observe)
    return lines
