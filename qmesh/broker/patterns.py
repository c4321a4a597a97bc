"""Regular expressions that can't stall the loop, for policies and for searches by name.

The engine is Rust's `regex`, whose time is at most the pattern's size times the name's length. It comes with
pydantic-core, because RE2's bindings have no wheels for Alpine or for free-threaded Python.
"""

import re
from collections.abc import Callable, Iterator

from qmesh.broker.errors import PreconditionFailedError

CHARACTERS_MAX = 4096
SIZE_MAX = 5000
"""Of a pattern whose counted repetitions are written out. A character is 1."""
_CLASS_SIZE = 10

_TOKEN = re.compile(r"\\.|\[\^?\]?(?:\[:\^?[a-z]+:\]|\\.|[^\]\\])*+\]?|\{\d{1,9}(?:,\d{0,9})?\}|\(\?<?[=!]|.", re.S)
_CLASS_MEMBER = re.compile(r"\[:\^?[a-z]+:\]|\\.|.", re.S)
_COSTLY = re.compile(r"(?<!\\)(?:\\\\)*+(\\[pPuU]|\\x\{|\(\?[a-zA-Z-]*x)")
_WITHOUT = re.compile(r"\^\((?:\?:)?\(\?!([^()]*)\)\.\)\*\$")  # ^((?!text).)*$

# As in RabbitMQ, these classes are ASCII only. Rust's are all of Unicode, and slow to compile.
_ESCAPES = {
    r"\d": "[[:digit:]]",
    r"\D": "[^[:digit:]]",
    r"\s": "[[:space:]]",
    r"\S": "[^[:space:]]",
    r"\w": "[[:word:]]",
    r"\W": "[^[:word:]]",
    r"\<": "<",
    r"\>": ">",
}
_OUTSIDE_CLASS = _ESCAPES | {r"\b": r"(?-u:\b)", r"\B": r"(?-u:\B)", "{": r"\{"}
_INSIDE_CLASS = _ESCAPES | {"[": r"\[", "&": r"\&", "~": r"\~"}


def compile_pattern(pattern: str, ignore_case: bool = False) -> Callable[[str], bool]:
    """A test of whether the pattern matches anywhere in a name. `PreconditionFailedError` refuses the pattern."""
    from pydantic_core import SchemaError, SchemaValidator, core_schema

    def compiled(tokens: list[str]) -> Callable[[str], bool]:
        text = "(?i)" * ignore_case + "".join(map(_translate, tokens))
        return SchemaValidator(core_schema.str_schema(pattern=text, regex_engine="rust-regex")).isinstance_python

    try:
        _check_cost(pattern)
        tests = [(compiled(tokens), wanted) for tokens, wanted in _conditions(pattern)]
    except (SchemaError, ValueError) as error:
        reason = str(error).splitlines()[-1].strip().removeprefix("error: ")
        raise PreconditionFailedError(
            f"the pattern {pattern[:200]!r} is no regular expression that qmesh can use ({reason}): "
            "write one like '^orders\\.'"
        ) from None
    if len(tests) == 1 and tests[0][1]:
        return tests[0][0]
    return lambda name: all(test(name) == wanted for test, wanted in tests)


def _check_cost(pattern: str) -> None:
    if len(pattern) > CHARACTERS_MAX:
        raise ValueError(f"it has over {CHARACTERS_MAX} characters")
    if costly := _COSTLY.search(pattern):
        raise ValueError(f"{costly[1]} is not supported")
    groups, last = [0], 0  # the size of each open group, and of what a count would repeat
    for token in _TOKEN.findall(pattern):
        if token[0] == "(":
            groups.append(_CLASS_SIZE * (token != "("))
        elif token == ")" and len(groups) > 1:
            last = groups.pop() + 2
            groups[-1] += last
        elif token[0] == "{" and len(token) > 1:
            more = last * max(1, *(int(count or 0) for count in token[1:-1].split(","))) - last
            groups[-1] += more
            last += more
        elif token in "?*+":
            groups[-1] += 1
            last += 1
        elif token[0] == "[" and not token.isascii():
            raise ValueError("a class may list only ASCII characters")
        else:
            is_class = token[0] in ".[" or token in _ESCAPES
            last = _CLASS_SIZE if is_class else len(token.encode())
            groups[-1] += last
        if groups[-1] > SIZE_MAX:
            break
    if sum(groups) > SIZE_MAX:
        raise ValueError("it is too large once its repetitions are written out")


def _conditions(pattern: str) -> Iterator[tuple[list[str], bool]]:
    """Patterns without look-around, each with whether it must match or must not.

    No linear engine looks around, but policies often leave names out that way: `^(?!amq\\.)`, `(?<!\\.dead)$`. At
    either end of the name, that is the same as a second pattern.
    """
    if without := _WITHOUT.fullmatch(pattern):
        yield _TOKEN.findall(without[1]), False
        return
    parts = _top_level(_TOKEN.findall(pattern))
    if ["|"] not in parts:
        while len(parts) > 1 and parts[0] == ["^"] and parts[1][0] in ("(?=", "(?!") and parts[1][-1] == ")":
            opening, *rest = parts.pop(1)
            yield ["^", "(", *rest], opening == "(?="
        while len(parts) > 1 and parts[-1] == ["$"] and parts[-2][0] in ("(?<=", "(?<!"):
            opening, *rest = parts.pop(-2)
            yield ["(", *rest, "$"], opening == "(?<="
    yield [token for part in parts for token in part], True


def _top_level(tokens: list[str]) -> list[list[str]]:
    """Each outermost group as one list, and each other token as another."""
    parts: list[list[str]] = []
    depth = 0
    for token in tokens:
        if depth <= 0:
            parts.append([])
        parts[-1].append(token)
        depth += (token[0] == "(") - (token == ")")
    return parts


def _translate(token: str) -> str:
    """From the syntax of RabbitMQ's engine, PCRE, to Rust's."""
    if token[0] == "[":
        return "[" + _CLASS_MEMBER.sub(lambda member: _INSIDE_CLASS.get(member[0], member[0]), token[1:])
    return _OUTSIDE_CLASS.get(token, token)
