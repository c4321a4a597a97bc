"""The four ways in which an exchange picks bindings."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Protocol

from qmesh.broker.errors import PreconditionFailedError

if TYPE_CHECKING:
    from qmesh.broker.routing.exchange import Binding

Headers = Callable[[], Mapping[str, Any]]


class Matcher(Protocol):
    def add(self, binding: Binding) -> None: ...

    def remove(self, binding: Binding) -> None: ...

    def match(self, key: str, headers: Headers) -> Iterable[Binding]: ...


class FanoutMatcher:
    def __init__(self) -> None:
        self._bindings: dict[Binding, None] = {}

    def add(self, binding: Binding) -> None:
        self._bindings[binding] = None

    def remove(self, binding: Binding) -> None:
        del self._bindings[binding]

    def match(self, key: str, headers: Headers) -> Iterable[Binding]:
        return self._bindings


class DirectMatcher:
    def __init__(self) -> None:
        self._by_key: dict[str, dict[Binding, None]] = {}

    def add(self, binding: Binding) -> None:
        self._by_key.setdefault(binding.key, {})[binding] = None

    def remove(self, binding: Binding) -> None:
        del self._by_key[binding.key][binding]
        if not self._by_key[binding.key]:
            del self._by_key[binding.key]

    def match(self, key: str, headers: Headers) -> Iterable[Binding]:
        return self._by_key.get(key, ())


class HeadersMatcher(FanoutMatcher):
    _MODES = ("all", "any", "all-with-x", "any-with-x")

    def add(self, binding: Binding) -> None:
        if binding.table.get("x-match", "all") not in self._MODES:
            raise PreconditionFailedError(f"invalid x-match field value: expected one of {', '.join(self._MODES)}")
        super().add(binding)

    def match(self, key: str, headers: Headers) -> Iterable[Binding]:
        return [binding for binding in self._bindings if _fits(binding.table, headers())]


def _fits(wanted: Mapping[str, Any], headers: Mapping[str, Any]) -> bool:
    mode = wanted.get("x-match", "all")
    results = (
        name in headers and (value is None or _same(value, headers[name]))
        for name, value in wanted.items()
        if name != "x-match" and (mode.endswith("-with-x") or not name.startswith("x-"))
    )
    return any(results) if mode.startswith("any") else all(results)


def _same(one: object, other: object) -> bool:
    return one == other and isinstance(one, bool) == isinstance(other, bool)


class _Node:
    __slots__ = ("bindings", "children", "repeats")

    def __init__(self, repeats: bool = False) -> None:
        self.repeats = repeats
        self.children: dict[str, _Node] = {}
        self.bindings: dict[Binding, None] = {}


class TopicMatcher:
    """A trie of patterns, walked in every fitting place at once, so that no run of `#` makes it backtrack."""

    def __init__(self) -> None:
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

    def match(self, key: str, headers: Headers) -> Iterable[Binding]:
        nodes = _with_empty_matches([self._root])
        for word in _words(key):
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


MATCHERS: dict[str, Callable[[], Matcher]] = {
    "direct": DirectMatcher,
    "fanout": FanoutMatcher,
    "headers": HeadersMatcher,
    "topic": TopicMatcher,
}
