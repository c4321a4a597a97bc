"""Users and their permissions. Secrets can be set, and never read."""

from msgspec import Struct

from qmesh.admin import authorization, views
from qmesh.admin.call import Call
from qmesh.admin.declarations import PermissionDeclaration, UserDeclaration
from qmesh.admin.errors import bad_request, not_found
from qmesh.admin.paging import columns_of, listing
from qmesh.admin.replies import Reply, put_reply
from qmesh.admin.routing import Routes
from qmesh.broker import NotFoundError, User

routes = Routes()


class _Names(Struct):
    users: list[str]


@routes.get("/api/whoami", requires=authorization.login)
def whoami(call: Call) -> object:
    user = call.user
    is_internal = user.password_hash is not None or user is call.broker.users.guest
    return {"name": user.name, "tags": user.tags, "is_internal_user": is_internal}


@routes.get("/api/users", requires=authorization.administrator)
async def list_users(call: Call) -> Reply:
    return await listing(call, call.administration.users(), _describe)


@routes.get("/api/users/without-permissions", requires=authorization.administrator)
async def list_users_without_permissions(call: Call) -> Reply:
    """Tools offer to delete these, so an administrator, who needs no permissions, is not among them."""
    users = call.administration.users()
    return await listing(call, users, _describe, visible=lambda user: not (user.permissions or user.is_administrator))


@routes.get("/api/users/{user}", requires=authorization.administrator)
def show_user(call: Call, user: str) -> object:
    return columns_of(call, _describe(call.administration.user(user)))


@routes.put("/api/users/{user}", requires=authorization.administrator)
async def put_user(call: Call, user: str) -> Reply:
    existed = user in call.broker.users.accounts
    await call.json(UserDeclaration).apply(call.node, call.administration, user)
    return put_reply(existed)


@routes.delete("/api/users/{user}", requires=authorization.administrator)
def delete_user(call: Call, user: str) -> None:
    call.administration.delete_user(user)


@routes.post("/api/users/bulk-delete", requires=authorization.administrator)
async def delete_users(call: Call) -> None:
    names, administration, users = set(call.json(_Names).users), call.administration, call.broker.users
    administration.check_delete_users(names)

    def delete(name: str) -> None:
        if name in users.accounts:
            administration.delete_user(name)

    async for _ in call.node.mapped(sorted(names, key=call.user.name.__eq__), delete):  # the one who asks goes last
        pass


@routes.get("/api/permissions", requires=authorization.administrator)
@routes.get("/api/users/{user}/permissions", requires=authorization.administrator)
@routes.get("/api/vhosts/{vhost}/permissions", requires=authorization.administrator)
async def list_permissions(call: Call, user: str | None = None, vhost: str | None = None) -> Reply:
    if vhost is not None:
        call.broker.virtual_host(vhost)
    administration = call.administration
    rows = await views.permissions_of(call, administration.users() if user is None else [administration.user(user)])
    return await listing(
        call, rows, lambda row: row, name=lambda row: row["user"], visible=lambda row: vhost in (None, row["vhost"])
    )


@routes.get("/api/permissions/{vhost}/{user}", requires=authorization.administrator)
def show_permission(call: Call, vhost: str, user: str) -> object:
    return views.permission_definition(_permitted(call, vhost, user), vhost)


@routes.put("/api/permissions/{vhost}/{user}", requires=authorization.administrator)
def permit(call: Call, vhost: str, user: str) -> Reply:
    try:
        existed = vhost in call.administration.user(user).permissions
        call.json(PermissionDeclaration).apply(call.administration, vhost, user)
    except NotFoundError as error:
        raise bad_request(str(error)) from None  # as RabbitMQ answers
    return put_reply(existed)


@routes.delete("/api/permissions/{vhost}/{user}", requires=authorization.administrator)
def forbid(call: Call, vhost: str, user: str) -> None:
    call.administration.forbid(_permitted(call, vhost, user).name, vhost)


def _permitted(call: Call, vhost: str, name: str) -> User:
    if vhost not in (user := call.administration.user(name)).permissions:
        raise not_found(f"user {name!r} has no permissions in vhost {vhost!r}: PUT some to this path")
    return user


def _describe(user: User) -> views.Row:
    return {
        "name": user.name,
        "tags": user.tags,
        "limits": user.limits,
        "has_password": user.password_hash is not None,
        "has_secret_key": user.secret_key is not None,
    }
