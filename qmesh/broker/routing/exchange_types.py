"""The built-in exchange types. They use nothing that an outside package couldn't."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from zope.interface import implementer

from qmesh.broker.errors import PreconditionFailedError, UnknownExchangeTypeError
from qmesh.broker.routing.exchange import Binding, ExchangeType, IDelayingMatcher, IExchangeType, IMatcher, LazyMessage
from qmesh.discovery import PluginError, Plugins, load_failures


@implementer(IMatcher)
class FanoutMatcher:
    cacheable = True

    def __init__(self, *_: object) -> None:
        self._bindings: dict[Binding, None] = {}

    def add(self, binding: Binding) -> None:
        self._bindings[binding] = None

    def remove(self, binding: Binding) -> None:
        del self._bindings[binding]

    def match(self, routing_key: str, message: LazyMessage) -> Iterable[Binding]:
        return self._bindings


@implementer(IMatcher)
class DirectMatcher:
    cacheable = True

    def __init__(self, *_: object) -> None:
        self._by_key: dict[str, dict[Binding, None]] = {}

    def add(self, binding: Binding) -> None:
        self._by_key.setdefault(binding.key, {})[binding] = None

    def remove(self, binding: Binding) -> None:
        del self._by_key[binding.key][binding]
        if not self._by_key[binding.key]:
            del self._by_key[binding.key]

    def match(self, routing_key: str, message: LazyMessage) -> Iterable[Binding]:
        return self._by_key.get(routing_key, ())


@implementer(IMatcher)
class HeadersMatcher:
    cacheable = False
    _MODES = ("all", "any", "all-with-x", "any-with-x")

    def __init__(self, *_: object) -> None:
        self._wanted: dict[Binding, tuple[Callable[[Iterable[bool]], bool], dict[str, object]]] = {}

    def add(self, binding: Binding) -> None:
        mode = binding.table.get("x-match", "all")
        if mode not in self._MODES:
            raise PreconditionFailedError(f"invalid x-match field value: expected one of {', '.join(self._MODES)}")
        values = {
            name: _comparable(value)
            for name, value in binding.table.items()
            if name != "x-match" and (mode.endswith("-with-x") or not name.startswith("x-"))
        }
        self._wanted[binding] = any if mode.startswith("any") else all, values

    def remove(self, binding: Binding) -> None:
        del self._wanted[binding]

    def match(self, routing_key: str, message: LazyMessage) -> Iterable[Binding]:
        headers = {name: _comparable(value) for name, value in message().headers.items()}
        return [
            binding
            for binding, (combine, values) in self._wanted.items()
            if combine(name in headers and value in (None, headers[name]) for name, value in values.items())
        ]


def _comparable(value: object) -> object:
    """A form that compares as on RabbitMQ: text equals its bytes, and neither true nor 1.0 is 1."""
    match value:
        case str():
            return value.encode(errors="surrogateescape")
        case bool() | float():
            return type(value), value
        case list():
            return [_comparable(each) for each in value]
        case dict():
            return {name: _comparable(each) for name, each in value.items()}
    return value


class _Node:
    __slots__ = ("bindings", "children", "repeats")

    def __init__(self, repeats: bool = False) -> None:
        self.repeats = repeats
        self.children: dict[str, _Node] = {}
        self.bindings: dict[Binding, None] = {}


@implementer(IMatcher)
class TopicMatcher:
    """A trie of patterns, walked in every fitting place at once, so that no run of `#` makes it backtrack."""

    cacheable = True

    def __init__(self, *_: object) -> None:
        self._root = _Node()

    def add(self, binding: Binding) -> None:
        node = self._root
        for word in _words(binding.key):
            node = node.children.setdefault(word, _Node(repeats=word == "#"))
        node.bindings[binding] = None

    def remove(self, binding: Binding) -> None:
        words = _words(binding.key)
        path = [self._root]
        for word in words:
            path.append(path[-1].children[word])
        del path[-1].bindings[binding]
        while words and not (path[-1].bindings or path[-1].children):
            path.pop()
            del path[-1].children[words.pop()]

    def match(self, routing_key: str, message: LazyMessage) -> Iterable[Binding]:
        nodes = _with_empty_matches([self._root])
        for word in _words(routing_key):
            following = [node for node in nodes if node.repeats]
            following += [child for node in nodes for each in (word, "*") if (child := node.children.get(each))]
            nodes = _with_empty_matches(following)
        return [binding for node in nodes for binding in node.bindings]


def _words(key: str) -> list[str]:
    return key.split(".") if key else []


def _with_empty_matches(nodes: list[_Node]) -> dict[_Node, None]:
    reached: dict[_Node, None] = {}
    for start in nodes:
        node: _Node | None = start
        while node is not None and node not in reached:
            reached[node] = None
            node = node.children.get("#")
    return reached


@implementer(IDelayingMatcher)
class DelayedMatcher:
    """RabbitMQ's delayed-message plugin: it waits for the ms in `x-delay`, and then routes as `x-delayed-type` does."""

    cacheable = False

    def __init__(self, arguments: Mapping[str, Any], find_type: Callable[[str], IExchangeType]) -> None:
        name = arguments.get("x-delayed-type")
        refusal = "invalid arg 'x-delayed-type': expected another exchange type, such as 'direct'"
        if not isinstance(name, str) or name == "x-delayed-message":
            raise PreconditionFailedError(refusal)
        try:
            self._matcher = find_type(name).matcher(arguments, find_type)
        except UnknownExchangeTypeError as error:
            raise PreconditionFailedError(f"{refusal} ({error})") from None
        self.ignores_cc = getattr(self._matcher, "ignores_cc", False)

    def add(self, binding: Binding) -> None:
        self._matcher.add(binding)

    def remove(self, binding: Binding) -> None:
        self._matcher.remove(binding)

    def match(self, routing_key: str, message: LazyMessage) -> Iterable[Binding]:
        return self._matcher.match(routing_key, message)

    def delay(self, message: LazyMessage) -> tuple[int, Mapping[str, Any]] | None:
        """Clients send any kind of number, or its digits. Consumers see the delay negated, as they do on RabbitMQ."""
        header = message().headers.get("x-delay")
        try:
            delay_ms = min(int(header), 2**62) if header is not None and header is not True else 0
        except (TypeError, ValueError, OverflowError):
            return None
        return (delay_ms, {"x-delay": -delay_ms}) if delay_ms > 0 else None


BUILT_IN_TYPES: dict[str, IExchangeType] = {
    each.name: each
    for each in (
        ExchangeType("direct", DirectMatcher),
        ExchangeType("fanout", FanoutMatcher),
        ExchangeType("headers", HeadersMatcher),
        ExchangeType("topic", TopicMatcher),
        ExchangeType("x-consistent-hash", "qmesh.broker.routing.consistent_hash:ConsistentHashMatcher"),
        ExchangeType("x-delayed-message", DelayedMatcher, ("x-delayed-type",)),
    )
}


def exchange_type_names(plugins: Plugins) -> list[str]:
    return list(BUILT_IN_TYPES | plugins.all(IExchangeType))


def find_exchange_type(plugins: Plugins, name: str) -> IExchangeType:
    try:
        found = BUILT_IN_TYPES.get(name) or plugins.get(IExchangeType, name)
    except PluginError as error:
        raise UnknownExchangeTypeError(str(error)) from None
    if found is None:
        raise UnknownExchangeTypeError(
            f"unknown exchange type {name!r}: install its plugin, or use one of "
            f"{', '.join(exchange_type_names(plugins))}{load_failures(IExchangeType)}"
        )
    return found
