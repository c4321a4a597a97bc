"""The pages of users, and the forms that add, change and delete one and set its permissions."""

from typing import Any

from qmesh.admin import authorization
from qmesh.admin.console import forms
from qmesh.admin.console.actions import Report
from qmesh.admin.console.page_request import PageRequest
from qmesh.admin.console.rendering import url
from qmesh.admin.errors import bad_request
from qmesh.admin.replies import Reply
from qmesh.admin.routing import Routes
from qmesh.broker import Right

pages = Routes()

_USER = "/api/users/{user}"
_PERMISSION = "/api/permissions/{vhost}/{user}"
_KNOWN_TAGS = {
    "administrator": "May do everything, in every virtual host.",
    "monitoring": "Sees every count and connection, but no message.",
    "policymaker": "May change policies in its virtual hosts.",
}


@pages.get("/users", requires=authorization.administrator)
async def users(request: PageRequest) -> Reply:
    page = await request.numbered_page("GET /api/users")
    permissions = {each["name"]: await _permissions(request.naming(user=each["name"])) for each in page["items"]}
    return request.show("users.html", page=page, permissions=permissions)


@pages.get("/user", requires=authorization.administrator)
async def user(request: PageRequest) -> Reply:
    return request.show(
        "user.html",
        account=await request.fetch(f"GET {_USER}"),
        permissions=await _permissions(request),
        other_hosts=await _hosts_without_permissions(request),
        limits=await request.fetch("GET /api/user-limits/{user}", used="true"),
    )


@pages.get("/users/add", requires=authorization.administrator)
@pages.get("/user/edit", requires=authorization.administrator)
async def user_form(request: PageRequest) -> Reply:
    account = await request.fetch(f"GET {_USER}") if request.path == "/user/edit" else None
    return request.show("forms/edit_user.html", account=account, known_tags=_KNOWN_TAGS)


@pages.post("/users/add", requires=authorization.administrator)
async def add(request: PageRequest) -> Report:
    name = forms.required(request.form, "name")
    if await (request := request.naming(user=name)).exists(f"GET {_USER}"):  # A PUT would change it.
        raise bad_request(f"the user {name!r} exists already: choose another name")
    settings = _settings(request.form, [])
    await request.run(f"PUT {_USER}", settings)
    text = "The change is on disk." if "administrator" in settings["tags"] else "It has no permissions yet."
    return Report(f"Added the user {name}", _url(request), "the user", text)


@pages.post("/user/edit", requires=authorization.administrator)
async def edit(request: PageRequest) -> Report:
    before = await request.fetch(f"GET {_USER}")
    await request.run(f"PUT {_USER}", _settings(request.form, before["tags"]))
    return Report(f"Changed the user {before['name']}", _url(request), "the user")


@pages.get("/user/delete", requires=authorization.administrator)
async def delete_form(request: PageRequest) -> Reply:
    return request.show("forms/delete_user.html", account=await request.fetch(f"GET {_USER}"))


@pages.post("/user/delete", requires=authorization.administrator)
async def delete(request: PageRequest) -> Report:
    await request.run(f"DELETE {_USER}")
    return Report(f"Deleted the user {request.query['user']}", "/users", "the users")


@pages.get("/user/permit", requires=authorization.administrator)
async def permit_form(request: PageRequest) -> Reply:
    account = await request.fetch(f"GET {_USER}")
    current = await request.fetch(f"GET {_PERMISSION}") if "vhost" in request.query else None
    hosts = await _hosts_without_permissions(request)
    return request.show("forms/permit.html", account=account, current=current, hosts=hosts)


@pages.post("/user/permit", requires=authorization.administrator)
async def permit(request: PageRequest) -> Report:
    vhost = request.query.get("vhost", request.form.get("vhost", ""))
    patterns = {right.value: request.form.get(right.value, "") for right in Right}
    await request.naming(vhost=vhost).run(f"PUT {_PERMISSION}", patterns)
    return Report(f"Set the permissions of {request.query['user']} in {vhost}", _url(request), "the user")


@pages.get("/user/forbid", requires=authorization.administrator)
async def forbid_form(request: PageRequest) -> Reply:
    return request.show("forms/forbid.html", permission=await request.fetch(f"GET {_PERMISSION}"))


@pages.post("/user/forbid", requires=authorization.administrator)
async def forbid(request: PageRequest) -> Report:
    await request.run(f"DELETE {_PERMISSION}")
    title = f"Removed the permissions of {request.query['user']} in {request.query['vhost']}"
    return Report(title, _url(request), "the user")


async def _permissions(request: PageRequest) -> Any:
    return await request.fetch(f"GET {_USER}/permissions", sort="vhost")


async def _hosts_without_permissions(request: PageRequest) -> list[str]:
    """A new form offers only these, so that its defaults never replace what the user has."""
    return sorted(request.call.broker.virtual_hosts.keys() - {each["vhost"] for each in await _permissions(request)})


def _settings(form: forms.Form, tags_before: list[str]) -> dict[str, Any]:
    """A secret that is left empty stays as it is, and so does a tag that the form has no box for."""
    tags = [tag for tag in _KNOWN_TAGS if tag in form] + [tag for tag in tags_before if tag not in _KNOWN_TAGS]
    return {"tags": tags, "password": form.get("password") or None, "secret_key": form.get("secret_key") or None}


def _url(request: PageRequest) -> str:
    return url("/user", user=request.query["user"])
