"""RocketMQ's SQL92 subset, compiled to a function of a message's properties.

Logic has three values, with None for unknown, and a message matches only on True. Properties are text: one is read as
a number or a boolean when it is compared with one, and the comparison is unknown if it isn't one.
"""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, Final

import lark

from qmesh.broker.topics.errors import FilterError
from qmesh.logs import quoted

NESTING_MAX: Final = 32
NUMBER_LENGTH_MAX: Final = 400
"""Room for any double in full. Longer text is no number, so that a long property isn't read anew by every test."""

_GRAMMAR: Final = r"""
?either: both ("OR"i both)*
?both: negation ("AND"i negation)*
?negation: test | "NOT"i negation -> inverse
?test: value
    | value COMPARISON value -> comparison
    | value "IS"i [NOT] "NULL"i -> null
    | value [NOT] "BETWEEN"i value "AND"i value -> between
    | value [NOT] "IN"i "(" STRING ("," STRING)* ")" -> among
    | value [NOT] (CONTAINS | STARTSWITH | ENDSWITH) STRING -> search
?value: NAME -> property | (STRING | NUMBER | TRUE | FALSE) -> constant | "(" either ")"

NOT: "NOT"i
TRUE: "TRUE"i
FALSE: "FALSE"i
CONTAINS: "CONTAINS"i
STARTSWITH: "STARTSWITH"i
ENDSWITH: "ENDSWITH"i
COMPARISON: /<>|<=|>=|[<>=]/
NAME: /[a-z_$][a-z0-9_$]*/i
STRING: /'(?:[^']|'')*'/
NUMBER: /[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+|l)?/i
%ignore /\s+|--[^\n\r]*|\/\*[\s\S]*?\*\//
"""

_COMPARISONS: Final[dict[str, Callable[[Any, Any], bool]]] = {
    "=": operator.eq,
    "<>": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_SEARCHES: Final[dict[str, Callable[[str, str], bool]]] = {
    "CONTAINS": str.__contains__,
    "STARTSWITH": str.startswith,
    "ENDSWITH": str.endswith,
}

_Value = str | float | None
_Expression = Callable[[Mapping[str, str]], _Value]


def compile_sql(text: str) -> Callable[[Mapping[str, str]], bool]:
    """Raise `FilterError` for an expression that can't be used."""
    try:
        condition = _condition(_parser().parse(text), NESTING_MAX)
    except lark.UnexpectedInput as error:
        problem = f"it can't be parsed at line {error.line}, column {error.column}"
    except ValueError as error:
        problem = str(error)
    else:
        return lambda properties: condition(properties) is True
    raise FilterError(f"the SQL92 filter {quoted(text)} is refused: {problem}")


@functools.cache
def _parser() -> lark.Lark:
    return lark.Lark(_GRAMMAR, start="either", parser="lalr", lexer="basic")


def _condition(tree: Any, depth: int) -> _Expression:
    expression = _compile(tree, depth)
    if tree.data == "property":
        return lambda properties: _compare(operator.eq, expression(properties), True)
    if tree.data == "constant" and not isinstance(expression({}), bool):
        raise ValueError(f"{quoted(tree.children[0])} is neither true nor false")
    return expression


def _compile(tree: Any, depth: int) -> _Expression:
    if not depth:
        raise ValueError(f"it nests more than {NESTING_MAX} deep")
    depth -= 1
    match tree.data, tree.children:
        case "property", [token]:
            return operator.methodcaller("get", token.value)
        case "constant", [token]:
            constant = _constant(token)
            return lambda _: constant
        case "either" | "both", parts:
            return _junction([_condition(part, depth) for part in parts], decisive=tree.data == "either")
        case "inverse", [part]:
            return _inverse(_condition(part, depth))
        case "comparison", [left, sign, right]:
            return _comparison(left, sign, right, depth)
        case "between", [subject, negated, low, high]:
            bounds = [_comparison(subject, ">=", low, depth), _comparison(subject, "<=", high, depth)]
            test = _junction(bounds, decisive=False)
        case "null", [subject, negated]:
            test = _applied(lambda value: value is None, _compile(subject, depth))
        case "among", [subject, negated, *tokens]:
            choices = {_constant(token) for token in tokens}
            test = _applied(lambda value: None if value is None else value in choices, _compile(subject, depth))
        case _, [subject, negated, verb, token]:
            search, part = _SEARCHES[verb.type], str(_constant(token))
            test = _applied(
                lambda value: search(value, part) if isinstance(value, str) and part else None, _compile(subject, depth)
            )
    return _inverse(test) if negated else test


def _constant(token: lark.Token) -> _Value:
    if token.type == "STRING":
        return token[1:-1].replace("''", "'")
    if token.type == "NUMBER":
        return _number(token.rstrip("lL"))
    return token.type == "TRUE"


def _comparison(left: Any, sign: str, right: Any, depth: int) -> _Expression:
    if sign not in ("=", "<>"):
        for side in (left, right):
            if side.data != "property" and (side.data != "constant" or side.children[0].type != "NUMBER"):
                raise ValueError(f"{sign} compares only properties and numbers")
    compare, first, second = _COMPARISONS[sign], _compile(left, depth), _compile(right, depth)
    return lambda properties: _compare(compare, first(properties), second(properties))


def _compare(compare: Callable[[Any, Any], bool], left: _Value, right: _Value) -> bool | None:
    left, right = _like(right, left), _like(left, right)
    return None if left is None or right is None else compare(left, right)


def _like(model: _Value, value: _Value) -> _Value:
    """Read text as the kind of value that it is compared with."""
    if not isinstance(value, str) or isinstance(model, str):
        return value
    return len(value) == 4 and value.lower() == "true" if isinstance(model, bool) else _number(value)


def _number(text: str) -> float | None:
    if len(text) > NUMBER_LENGTH_MAX:
        return None
    try:
        return int(text) if len(text) <= 20 and text.lstrip("+-").isdigit() else float(text)
    except ValueError:
        return None


def _junction(parts: list[_Expression], decisive: bool) -> _Expression:
    def evaluate(properties: Mapping[str, str]) -> bool | None:
        result: bool | None = not decisive
        for part in parts:
            value = part(properties)
            if value is decisive:
                return decisive
            if value is None:
                result = None
        return result

    return evaluate


def _inverse(condition: _Expression) -> _Expression:
    return _applied(lambda value: None if value is None else not value, condition)


def _applied(function: Callable[[_Value], _Value], argument: _Expression) -> _Expression:
    return lambda properties: function(argument(properties))
