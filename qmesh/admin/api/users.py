"""Users and their permissions. Secrets can be set, and never read."""

from qmesh.admin import authorization, views
from qmesh.admin.call import Call
from qmesh.admin.declarations import PermissionDeclaration, UserDeclaration, check_no_lock_out
from qmesh.admin.errors import not_found
from qmesh.admin.paging import columns_of, listing
from qmesh.admin.replies import Reply, put_reply
from qmesh.admin.routing import Routes
from qmesh.broker import User

routes = Routes()


@routes.get("/api/whoami", requires=authorization.login)
def whoami(call: Call) -> object:
    return {"name": call.user.name, "tags": call.user.tags}


@routes.get("/api/users", requires=authorization.administrator)
async def list_users(call: Call) -> Reply:
    return await listing(call, call.broker.users.accounts.values(), _describe)


@routes.get("/api/users/{user}", requires=authorization.administrator)
def show_user(call: Call, user: str) -> object:
    return columns_of(call, _describe(call.broker.users.get(user)))


@routes.put("/api/users/{user}", requires=authorization.administrator)
async def put_user(call: Call, user: str) -> Reply:
    existed = user in call.broker.users.accounts
    await call.json(UserDeclaration).apply(call.node, user)
    return put_reply(existed)


@routes.delete("/api/users/{user}", requires=authorization.administrator)
def delete_user(call: Call, user: str) -> None:
    check_no_lock_out(call.broker.users, user)
    call.broker.users.delete(user)


@routes.get("/api/permissions", requires=authorization.administrator)
@routes.get("/api/users/{user}/permissions", requires=authorization.administrator)
@routes.get("/api/vhosts/{vhost}/permissions", requires=authorization.administrator)
async def list_permissions(call: Call, user: str | None = None, vhost: str | None = None) -> Reply:
    if vhost is not None:
        call.broker.virtual_host(vhost)
    users = call.broker.users
    rows = await views.permissions_of(call, users.accounts.values() if user is None else [users.get(user)])
    return await listing(
        call, rows, lambda row: row, name=lambda row: row["user"], visible=lambda row: vhost in (None, row["vhost"])
    )


@routes.get("/api/permissions/{vhost}/{user}", requires=authorization.administrator)
def show_permission(call: Call, vhost: str, user: str) -> object:
    return views.permission_definition(_permitted(call, vhost, user), vhost)


@routes.put("/api/permissions/{vhost}/{user}", requires=authorization.administrator)
def permit(call: Call, vhost: str, user: str) -> Reply:
    existed = vhost in call.broker.users.get(user).permissions
    call.json(PermissionDeclaration).apply(call.broker, vhost, user)
    return put_reply(existed)


@routes.delete("/api/permissions/{vhost}/{user}", requires=authorization.administrator)
def forbid(call: Call, vhost: str, user: str) -> None:
    call.broker.users.forbid(_permitted(call, vhost, user).name, vhost)


def _permitted(call: Call, vhost: str, name: str) -> User:
    if vhost not in (user := call.broker.users.get(name)).permissions:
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
