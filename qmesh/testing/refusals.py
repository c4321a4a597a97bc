"""Remembers the publishes that reached no queue and the requests that were refused, for a failed test's report."""

from collections import Counter

from qmesh.broker import Broker, Outcome

_KINDS_MAX = 20
_TEXT_MAX = 500
_FATES = {
    Outcome.UNROUTABLE: "unroutable",
    Outcome.REJECTED: "rejected by a full queue",
    Outcome.NO_CONSUMERS: "returned for want of a consumer",
}


class Refusals:
    """It counts repeats, keeps the latest few kinds, and outlasts the broker's restarts."""

    def __init__(self) -> None:
        self._counts = Counter[str]()

    def watch(self, core: Broker) -> None:
        def not_routed(virtual_host: str, exchange: str, key: str, outcome: Outcome) -> None:
            place = f"exchange {exchange!r} in vhost {virtual_host!r} with routing key {key!r}"
            self._note(f"{_FATES[outcome]}: a message for {place}")

        core.traffic.not_routed = not_routed
        core.traffic.refused = lambda protocol, reason: self._note(f"refused over {protocol}: {str(reason)!r}")

    def clear(self) -> None:
        self._counts.clear()

    def lines(self) -> list[str]:
        return [line + f" ({count} times)" * (count > 1) for line, count in self._counts.copy().items()]

    def _note(self, line: str) -> None:
        self._counts[line[:_TEXT_MAX]] += 1
        if len(self._counts) > _KINDS_MAX:
            del self._counts[next(iter(self._counts))]
