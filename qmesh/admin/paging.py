"""Long lists, with RabbitMQ's `name`, `use_regex`, `sort`, `sort_reverse`, `columns`, `page` and `page_size`."""

import re
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from operator import attrgetter
from typing import Any, TypeVar

from qmesh.admin.call import Call
from qmesh.admin.errors import bad_request
from qmesh.admin.replies import Reply, encode, json_reply

T = TypeVar("T")
Row = Mapping[str, Any]

PAGE_SIZE = 100
PAGE_SIZE_MAX = 500
COLUMNS_MAX = 64
_CHEAP_SLICE_ITEMS = 1000


async def listing(
    call: Call,
    items: Iterable[T],
    describe: Callable[[T], Row],
    *,
    name: Callable[[T], str] = attrgetter("name"),
    visible: Callable[[T], bool] | None = None,
    keys: Mapping[str, Callable[[T], Any]] | None = None,
) -> Reply:
    """A page if the call asks for one, and otherwise an array that is written in slices. By name, unless sorted.

    Only the items that are sent are described, unless the sort is by a column that has no short cut in `keys`.
    """
    pick = _picker(call)
    mine = list(items) if visible is None else await _kept(call, items, visible)
    matches = _matcher(call)
    chosen = mine if matches is None else await _kept(call, mine, lambda item: matches(name(item)))

    column = call.query.get("sort") or "name"
    key = {"name": name, **(keys or {})}.get(column) or (lambda item: _comparable(_dig(describe(item), column)))
    values: list[Any] = []
    async for some in call.node.slices(chosen, _CHEAP_SLICE_ITEMS):
        values += map(key, some)
    order = sorted(range(len(chosen)), key=values.__getitem__, reverse=call.flag("sort_reverse"))

    def row(index: int) -> Row:
        return pick(describe(chosen[index]))

    if "page" not in call.query and "page_size" not in call.query:
        return Reply(json_array(call, order, row))
    page, size = call.number("page", 1, least=1), call.number("page_size", PAGE_SIZE, 1, PAGE_SIZE_MAX)
    rows = [row(index) for index in order[(page - 1) * size : page * size]]
    counts = {"total_count": len(mine), "filtered_count": len(chosen), "item_count": len(rows)}
    return json_reply({"items": rows, "page": page, "page_size": size, "page_count": -(-len(chosen) // size), **counts})


async def json_array(call: Call, items: Iterable[T], describe: Callable[[T], object]) -> AsyncGenerator[bytes, None]:
    lead = b"["
    async for some in call.node.slices(items):
        yield lead + encode([describe(item) for item in some])[1:-1]
        lead = b","
    yield b"[]" if lead == b"[" else b"]"


def columns_of(call: Call, row: Row) -> Row:
    """One object, cut down to the call's `columns`."""
    return _picker(call)(row)


async def _kept(call: Call, items: Iterable[T], wanted: Callable[[T], bool]) -> list[T]:
    kept: list[T] = []
    async for some in call.node.slices(items, _CHEAP_SLICE_ITEMS):
        kept += filter(wanted, some)
    return kept


def _matcher(call: Call) -> Callable[[str], bool] | None:
    if not (text := call.query.get("name")):
        return None
    if not call.flag("use_regex"):
        lowered = text.lower()
        return lambda name: lowered in name.lower()
    call.user.check_administrator("use_regex, which can stall the broker,")
    try:
        pattern = re.compile(text, re.IGNORECASE)
    except (re.error, OverflowError, RecursionError) as error:
        raise bad_request(f"name is not a regular expression ({error}): correct it, or leave out use_regex") from None
    return lambda name: pattern.search(name) is not None


def _picker(call: Call) -> Callable[[Row], Row]:
    columns = [column for column in call.query.get("columns", "").split(",") if column]
    if len(columns) > COLUMNS_MAX:
        raise bad_request(f"columns names more than {COLUMNS_MAX}: name fewer, or leave it out to get them all")
    paths = [column.split(".") for column in columns]
    return (lambda row: _pick(row, paths)) if paths else (lambda row: row)


def _pick(row: Row, paths: list[list[str]]) -> Row:
    picked = {}
    for key, value in row.items():
        if rests := [path[1:] for path in paths if path[0] == key]:
            picked[key] = _pick(value, rests) if all(rests) and isinstance(value, Mapping) else value
    return picked


def _dig(value: Any, column: str) -> Any:
    for key in column.split("."):
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def _comparable(value: Any) -> tuple[int, Any]:
    if value is None:
        return 0, 0
    return (1, value) if isinstance(value, int | float) else (2, str(value))
