"""Finds the queues and exchanges of a definitions file that would do less here than they did in RabbitMQ."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator

from qmesh.admin.declarations import ExchangeDeclaration, QueueDeclaration
from qmesh.broker import BrokerError, ExchangeDefinition, VirtualHost
from qmesh.broker.patterns import compile_pattern
from qmesh.broker.policies import APPLY_TO, EXCHANGE, Policy, PolicyKind

Place = tuple[str, str]
"""`queue` or `exchange`, and a name."""
Way = tuple[str, str | None]
"""An exchange, and the routing key that takes a message onward from there, or None if any might."""


class Gaps:
    """For one virtual host. Note the missing policies, then the exchanges, queues and bindings, and then `spread`."""

    def __init__(self, host: VirtualHost) -> None:
        self._host = host
        self.reasons: dict[Place, str] = {}
        """What each would lack."""
        self._missing: list[tuple[Policy, set[str], Callable[[str], bool]]] = []
        self._refused: list[Place] = []
        self._direct_exchanges = {"", "amq.direct"}
        self._leading_to: dict[Place, list[Way]] = defaultdict(list)
        self._dead_lettering: dict[str, dict[str | None, list[str]]] = defaultdict(lambda: defaultdict(list))
        """The queues, by their dead-letter exchange and routing key."""

    def note_missing(self, policy: Policy) -> None:
        """If its pattern or its `apply-to` can't be read, it may have been meant for anything."""
        types = policy.types if policy.apply_to in APPLY_TO else APPLY_TO["all"]
        if policy.definition.keys() <= PolicyKind.POLICY.keys - {"alternate-exchange"}:
            types = types - {EXCHANGE}
        try:
            matches = compile_pattern(policy.pattern)
        except BrokerError:
            matches = compile_pattern("")
        if policy.definition:
            self._missing.append((policy, types, matches))

    def note_exchange(self, name: str, declared: ExchangeDeclaration) -> None:
        table = dict(declared.arguments or {})
        try:
            self._host.topology.check_exchange(ExchangeDefinition(name=name, type=declared.type, table=table))
        except BrokerError:
            self._refused.append(("exchange", name))
            return
        if declared.type == "direct":
            self._direct_exchanges.add(name)
        if alternate := (self._policy_definition(("exchange", name), EXCHANGE) | table).get("alternate-exchange"):
            self._leading_to["exchange", str(alternate)].append((name, None))

    def note_queue(self, name: str, declared: QueueDeclaration) -> None:
        table = {
            "x-queue-type": declared.type or self._host.settings.default_queue_type,
            **dict(declared.arguments or {}),
        }
        self._leading_to["queue", name].append(("", name))
        try:
            arguments = self._host.check_arguments(name, table)
        except BrokerError:
            self._refused.append(("queue", name))
            return
        arguments = arguments.under(self._policy_definition(("queue", name), arguments.queue_type))
        if (exchange := arguments.dead_letter_exchange) is not None:
            self._dead_lettering[exchange][arguments.dead_letter_routing_key].append(name)

    def note_binding(self, source: str, key: str, kind: str, destination: str) -> None:
        self._leading_to[kind, destination].append((source, key if source in self._direct_exchanges else None))

    def _policy_definition(self, place: Place, type: str) -> dict[str, object]:
        """That of the policies which it gets here. It has a gap if a missing one would have outranked those."""
        applied = self._host.policies.match(place[1], type)
        for policy, types, matches in self._missing:
            rival = applied.policy if policy.kind is PolicyKind.POLICY else applied.operator_policy
            is_outranked = rival is not None and rival.name != policy.name and rival.priority > policy.priority
            if type in types and not is_outranked and matches(place[1]):
                self.reasons[place] = f"it would lack its {policy}, which was left out"
                break
        return applied.definition

    def spread(self) -> Iterator[None]:
        """Add the queues whose dead letters would go to something that is left out, yielding after each step."""
        ways: deque[tuple[Way, Place]] = deque()  # each with what is left out at its end

        def lose(place: Place) -> None:
            inward: list[Way] = [(place[1], None)] if place[0] == "exchange" else self._leading_to.pop(place, [])
            ways.extend((way, place) for way in inward)

        for place in (*self._refused, *self.reasons):
            lose(place)
        while ways:
            (exchange, key), end = ways.popleft()
            ways.extend((way, end) for way in self._leading_to.pop(("exchange", exchange), ()))
            queues_by_key = self._dead_lettering[exchange]
            for each in list(queues_by_key) if key is None else (key, None):
                for queue in queues_by_key.pop(each, ()):
                    reason = f"its dead letters would go to {end[0]} {end[1]!r}, which was left out"
                    self.reasons.setdefault(("queue", queue), reason)
                    lose(("queue", queue))
            yield
