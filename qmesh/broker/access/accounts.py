"""A user as the settings define one, for a first start."""

from collections.abc import Mapping

import attrs

from qmesh.broker.access.permissions import Permission


@attrs.frozen(kw_only=True)
class Account:
    name: str
    password: str | None = attrs.field(default=None, repr=False)
    secret_key: str | None = attrs.field(default=None, repr=False)
    tags: tuple[str, ...] = ()
    permissions: Mapping[str, Permission] = attrs.field(factory=dict, hash=False)
    """By virtual host."""
