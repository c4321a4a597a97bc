"""The users that the settings define. No error here repeats a secret."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from qmesh.broker import BrokerError
from qmesh.broker.access import ADMINISTRATOR, Account, Permission, Right
from qmesh.broker.access.passwords import check_password
from qmesh.broker.access.users import check_name, check_secret_key, check_tags
from qmesh.plugin import values

_KEYS = ("password", "secret_key", "administrator", "tags", "permissions", *Right)
_EXAMPLE = 'write a table such as [users.alice], with password = "..." under it'


def accounts(value: str | Mapping[str, Any] | Iterable[Account] | None) -> tuple[Account, ...]:
    """A table for each user's name. As text, it is an inline TOML table."""
    if isinstance(value, str):
        import tomllib

        try:
            value = tomllib.loads(f"users = {value}")["users"]
        except (ValueError, RecursionError):
            raise ValueError('this is not an inline TOML table: write it like {alice = {password = "..."}}') from None
    if isinstance(value, Mapping):
        return tuple(account(name, fields) for name, fields in value.items())
    if isinstance(value, list | tuple) and all(isinstance(each, Account) for each in value):
        return tuple(value)
    raise ValueError(f"these are not users: {_EXAMPLE}")


def account(name: str, fields: object) -> Account:
    try:
        check_name(name)
        return _account(name, _table(fields, _KEYS, _EXAMPLE))
    except (BrokerError, ValueError) as error:
        raise ValueError(f"user {name!r}: {error}") from None


def _account(name: str, fields: dict[str, Any]) -> Account:
    password, secret_key = (values.secret(fields[key]) if key in fields else None for key in _KEYS[:2])
    if password is not None:
        check_password(password.encode())
    if secret_key is not None:
        check_secret_key(secret_key)
    tags = values.items(fields.get("tags")) + (ADMINISTRATOR,) * values.switch(fields.get("administrator", False))
    check_tags(tags)
    hint = f'write a table such as [users.{name}.permissions.staging], with read = ".*" under it'
    if not isinstance(by_host := fields.get("permissions", {}), Mapping):
        raise ValueError(hint)
    permissions = {host: Permission(**_table(each, Right, hint)) for host, each in by_host.items()}
    if patterns := {right: fields[right] for right in attrs.fields_dict(Permission) if right in fields}:
        if "/" in permissions:
            raise ValueError("the permissions in '/' are given twice: keep one set")
        permissions["/"] = Permission(**patterns)
    return Account(name=name, password=password, secret_key=secret_key, tags=tags, permissions=permissions)


def _table(value: object, known: Iterable[str], hint: str) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ValueError(hint)
    keys, table = list(known), {values.key(key): each for key, each in value.items()}
    if len(table) < len(value):
        raise ValueError("a key is set twice: keep one")
    for key in table.keys() - set(keys):
        nearest = difflib.get_close_matches(key, keys, 1)
        cure = f"did you mean {nearest[0]}?" if nearest else f"the keys are {', '.join(keys)}"
        raise ValueError(f"there is no key {key!r}: {cure} (Settings of the broker go above the first [table].)")
    return table
