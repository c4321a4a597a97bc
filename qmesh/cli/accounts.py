"""Where `qmesh user` finds users: in a running broker, or in the folder of a stopped one."""

from typing import Any, Protocol

from qmesh.cli.api import Api, path
from qmesh.cli.limits import change_limits
from qmesh.cli.output import Item


class Accounts(Protocol):
    """A change is on disk when its method returns. All raise `Failure`."""

    def everyone(self) -> list[Item]:
        """Each has `name`, `tags`, `has_password`, `has_secret_key`, `limits`, and `permissions` by virtual host."""

    def put(self, name: str, **fields: Any) -> None:
        """Any of `password`, `secret_key` and `tags`. An empty secret is taken away."""

    def delete(self, name: str) -> None: ...

    def permit(self, name: str, vhost: str, patterns: dict[str, str]) -> None: ...

    def forbid(self, name: str, vhost: str) -> None: ...

    def limit(self, name: str, limits: dict[str, int]) -> None:
        """-1 takes a limit away, and those not named stay."""


class ApiAccounts:
    def __init__(self, api: Api) -> None:
        self._api = api

    def everyone(self) -> list[Item]:
        users = {user["name"]: {**user, "permissions": {}} for user in self._api.numbered_pages(path("users"))}
        for each in self._api.numbered_pages(path("permissions")):
            if user := users.get(each["user"]):
                user["permissions"][each["vhost"]] = {right: each[right] for right in ("configure", "write", "read")}
        return list(users.values())

    def put(self, name: str, **fields: Any) -> None:
        self._api.call("PUT", path("users", name), fields)

    def delete(self, name: str) -> None:
        self._api.call("DELETE", path("users", name))

    def permit(self, name: str, vhost: str, patterns: dict[str, str]) -> None:
        self._api.call("PUT", path("permissions", vhost, name), patterns)

    def forbid(self, name: str, vhost: str) -> None:
        self._api.call("DELETE", path("permissions", vhost, name))

    def limit(self, name: str, limits: dict[str, int]) -> None:
        change_limits(self._api, "user", name, limits)
