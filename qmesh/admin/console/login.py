"""Logging in to the console, and out."""

import re

from qmesh.admin import authorization, guards
from qmesh.admin.console.page_request import PageRequest
from qmesh.admin.console.sessions import SESSION_SECONDS
from qmesh.admin.replies import Reply
from qmesh.admin.routing import Routes
from qmesh.broker import AccessRefusedError, UsernamePassword

pages = Routes()

_OWN_PAGE = re.compile(r"(/[a-z-]+)+(\?[\w%=&.~-]*)?", re.ASCII)


@pages.get("/login", requires=authorization.public)
def login_form(request: PageRequest) -> Reply:
    return request.show("login.html", destination="/")


@pages.post("/login", requires=authorization.public)
async def log_in(request: PageRequest) -> Reply:
    call, wanted = request.call, request.query.get("to", "")
    destination = wanted if _OWN_PAGE.fullmatch(wanted) else "/"
    form = request.form
    credentials = UsernamePassword(form.get("user", "").encode(), form.get("password", "").encode())
    try:
        user = await call.broker.users.log_in(credentials, request.peer)
    except AccessRefusedError as refusal:
        return request.show("login.html", 401, destination=destination, refusal=str(refusal), name=form.get("user", ""))
    request.sessions.end(request.token)
    if user is call.broker.users.guest:  # who is let in by address, at each request
        return _redirect(request, destination, "")
    return _redirect(request, destination, request.sessions.begin(user, request.now))


@pages.post("/logout", requires=authorization.public)
def log_out(request: PageRequest) -> Reply:
    request.sessions.end(request.token)
    return _redirect(request, "/login", "")


def _redirect(request: PageRequest, destination: str, token: str) -> Reply:
    """An empty token takes the cookie away. Behind a proxy, only the origin tells of TLS."""
    origin = guards.header(request.call.headers, "Origin") or ""
    is_secure = request.reached.scheme == "tls" or origin.startswith("https:")
    age = SESSION_SECONDS if token else 0
    cookie = f"{request.cookie_name}={token}; Path=/; Max-Age={age}; HttpOnly; SameSite=Strict{'; Secure' * is_secure}"
    return Reply(status=303, headers={"Location": destination, "Set-Cookie": cookie})
