"""The handlers of event buses, and their dead letters. The rights are those that a bus needs for the same work."""

from qmesh.admin import authorization
from qmesh.admin.call import Call
from qmesh.admin.inspecting import page_by_key, paging_of, replay_wanted, scope_of, visible_handlers
from qmesh.admin.routing import Routes
from qmesh.broker import Right
from qmesh.bus_names import BusNames

routes = Routes()


def _may_read(call: Call) -> None:
    call.user.check(Right.READ, *scope_of(call).topic(BusNames(call.path["bus"]).dead_topic))


def _may_replay(call: Call) -> None:
    _may_read(call)
    names = BusNames(call.path["bus"])
    for topic in names.dead_topic, names.later_topic:
        call.user.check(Right.WRITE, *scope_of(call).topic(topic))


@routes.get("/api/handlers", requires=authorization.login)
async def list_handlers(call: Call) -> object:
    handlers = {f"{each.bus} {each.name}": each for each in await visible_handlers(call)}
    return await page_by_key(call, handlers, lambda key: handlers[key].describe())


@routes.get("/api/handlers/{bus}/{handler}/dead-letters", requires=_may_read)
async def dead_letters(call: Call, bus: str, handler: str) -> object:
    return await call.node.bus_handlers.letters(bus, handler, paging_of(call))


@routes.post("/api/handlers/{bus}/{handler}/dead-letters/replay", requires=_may_replay)
async def replay(call: Call, bus: str, handler: str) -> object:
    wanted = replay_wanted(call)
    if wanted.position is not None:
        return await call.node.bus_handlers.replay_one(bus, handler, wanted.position)
    return await call.node.bus_handlers.replay_all(bus, handler, wanted.cursor)
