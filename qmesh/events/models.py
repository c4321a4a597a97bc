"""Pydantic models as event data. They write and read their own JSON, so qmesh never imports Pydantic."""

import math
from typing import Any

import msgspec

from qmesh.events.errors import InvalidEvent


def is_model(candidate: type) -> bool:
    return hasattr(candidate, "model_validate_json")


def encode_model(value: Any) -> msgspec.Raw:
    """msgspec's `enc_hook`."""
    if not is_model(type(value)):
        raise TypeError(f"Encoding objects of type {type(value).__name__} is unsupported")
    return msgspec.Raw(value.model_dump_json(round_trip=True, warnings="error"))


def decode_model(model: Any, value: object) -> Any:
    """msgspec's `dec_hook`."""
    if not is_model(model):
        raise TypeError(f"cannot build a {model.__name__} from JSON")
    return model.model_validate_json(msgspec.json.encode(value), by_name=True)


def plain_values(model: Any, path: str) -> object:
    """The model as JSON's types. Raises `InvalidEvent` if a handler would not get the same values back."""
    try:
        plain = msgspec.json.decode(encode_model(model))
        copy = decode_model(type(model), plain)
    except Exception as error:  # The user's serializers and validators run here, and may raise anything.
        name = type(model).__name__
        raise InvalidEvent(f"{path}, a {name}, cannot be written as JSON and read back: {error}") from None
    if copy != model:
        _check_kept(model.model_dump(), copy.model_dump(), path)
    return plain


def _check_kept(value: Any, copy: Any, path: str) -> None:
    """Pydantic silently writes a secret as asterisks, and NaN as null."""
    if value == copy:
        return
    if isinstance(value, dict) and isinstance(copy, dict):
        for (key, part), copied in zip(value.items(), copy.values(), strict=False):
            _check_kept(part, copied, f"{path}[{key!r:.100}]")
    elif isinstance(value, list | tuple | set | frozenset) and isinstance(copy, list | tuple | set | frozenset):
        for index, (part, copied) in enumerate(zip(value, copy, strict=False)):
            _check_kept(part, copied, f"{path}[{index}]")
    elif hasattr(value, "get_secret_value"):
        raise InvalidEvent(f"{path} is a secret, and would arrive as asterisks: leave it out, or add a serializer")
    elif isinstance(value, float) and not math.isfinite(value):
        raise InvalidEvent(f"{path} is {value}, which JSON cannot carry: use None or a string")
