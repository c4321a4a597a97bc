"""Topics and their consumer groups."""

import base64
from typing import Annotated, Literal

import attrs
import msgspec
from msgspec import UNSET, Meta, UnsetType

from qmesh.admin import authorization
from qmesh.admin.call import Call
from qmesh.admin.errors import bad_request
from qmesh.admin.inspecting import page_by_key, scope_of, topic_named
from qmesh.admin.replies import Reply, put_reply
from qmesh.admin.routing import Routes
from qmesh.broker import Right, Topic, TopicSettings, inspection
from qmesh.broker.inspection import GroupViews, View
from qmesh.broker.session.session import Session
from qmesh.broker.session.topics import TopicSession

routes = Routes()

_Positive = Annotated[int, Meta(ge=1, lt=10**18)]
_OF_NO_BUS: View = {"bus": None, "handler": None}


class TopicChange(msgspec.Struct, forbid_unknown_fields=True):
    partition_count: _Positive | UnsetType = msgspec.field(default=UNSET, name="partitions")
    age_ms_max: _Positive | UnsetType | None = UNSET
    bytes_max: _Positive | UnsetType | None = UNSET


class Send(msgspec.Struct, forbid_unknown_fields=True):
    body: str
    encoding: Literal["text", "base64"] = "text"
    tag: str = ""
    keys: list[str] = []
    properties: dict[str, str] = {}
    partition: int | None = None
    delay_ms: Annotated[int, Meta(ge=0)] = 0


class Reset(msgspec.Struct, forbid_unknown_fields=True):
    topic: str
    to: Literal["earliest", "latest"] | int
    """Or a time in ms."""


@routes.get("/api/topics", requires=authorization.login)
async def list_topics(call: Call) -> object:
    scope, topics = scope_of(call), {topic.name: topic for topic in call.broker.topics}

    def describe(name: str) -> View | None:
        is_seen = authorization.sees(call.user, *scope.topic(name))
        return inspection.describe_topic(call.broker, topics[name]) if is_seen else None

    return await page_by_key(call, topics, describe)


@routes.get("/api/topics/{topic}", requires=authorization.scope_of("topic"))
def show_topic(call: Call, topic: str) -> object:
    scope, found = scope_of(call), topic_named(call, topic)
    groups = [each for each in call.broker.groups.of_topic(found) if authorization.sees(call.user, *scope.group(each))]
    return inspection.describe_topic(call.broker, found) | {
        "offsets": [{"partition": each.index, "first": each.first, "end": each.end} for each in found.partitions],
        "lags": [{"group": group, "lag": found.lag(group)} for group in groups],
    }


@routes.put("/api/topics/{topic}", requires=authorization.may(Right.CONFIGURE, "topic"))
def declare_topic(call: Call, topic: str) -> Reply:
    session, given = _session(call), msgspec.structs.asdict(call.json(TopicChange))
    before, settings = call.broker.topics.get(topic), session.settings_of(topic) or TopicSettings()
    changed = attrs.evolve(settings, **{name: value for name, value in given.items() if value is not UNSET})
    if changed.partition_count != settings.partition_count:
        changed = attrs.evolve(changed, read_count=None, write_count=None)
    session.declare(topic, changed)
    return put_reply(existed=before is not None)


@routes.delete("/api/topics/{topic}", requires=authorization.may(Right.CONFIGURE, "topic"))
def delete_topic(call: Call, topic: str) -> None:
    _session(call).delete(topic_named(call, topic).name)


@routes.delete("/api/topics/{topic}/contents", requires=authorization.may(Right.CONFIGURE, "topic"))
def purge_topic(call: Call, topic: str) -> object:
    return {"purged": _session(call).purge(topic)}


@routes.post("/api/topics/{topic}/send", requires=authorization.may(Right.WRITE, "topic"), is_logged=False)
def send(call: Call, topic: str) -> object:
    wanted = call.json(Send)
    message, index, offset = _session(call).send(
        topic,
        _body_of(wanted),
        tag=wanted.tag,
        keys=wanted.keys,
        properties=wanted.properties,
        index=wanted.partition,
        delay_ms=wanted.delay_ms,
    )
    message_id = call.broker.codecs.decode(message).message_id
    return {"message_id": message_id, "position": message.position, "partition": index, "offset": offset}


@routes.get("/api/groups", requires=authorization.login)
async def list_groups(call: Call) -> object:
    scope, of_buses = scope_of(call), await call.node.bus_handlers.by_group()
    groups = GroupViews(call.broker)

    def describe(name: str) -> View | None:
        if not authorization.sees(call.user, *scope.group(name)):
            return None
        return groups.describe(name, _seen_topics(call, groups, name)) | of_buses.get(name, _OF_NO_BUS)

    return await page_by_key(call, groups.names, describe)


@routes.get("/api/groups/{group}", requires=authorization.scope_of("group"))
async def show_group(call: Call, group: str) -> object:
    of_buses = await call.node.bus_handlers.by_group()
    groups = GroupViews(call.broker)
    groups.check_exists(group)
    return groups.detail(group, _seen_topics(call, groups, group)) | of_buses.get(group, _OF_NO_BUS)


@routes.post("/api/groups/{group}/reset", requires=authorization.may(Right.READ, "group"))
async def reset_offsets(call: Call, group: str) -> object:
    wanted = call.json(Reset)
    time_ms = wanted.to if isinstance(wanted.to, int) else 0 if wanted.to == "earliest" else None
    moves = await _session(call).reset(group, wanted.topic, time_ms=time_ms)
    return {
        "offsets": [{"partition": each.index, "before": was, "after": now} for each, (was, now) in moves.items()],
        "members": len(call.broker.groups.members.consumers(group)),
    }


def _session(call: Call) -> TopicSession:
    return Session(call.broker, call.user).topics


def _seen_topics(call: Call, groups: GroupViews, group: str) -> list[Topic]:
    scope = scope_of(call)
    return [topic for topic in groups.topics_of(group) if authorization.sees(call.user, *scope.topic(topic.name))]


def _body_of(wanted: Send) -> bytes:
    try:
        return base64.b64decode(wanted.body, validate=True) if wanted.encoding == "base64" else wanted.body.encode()
    except ValueError:
        raise bad_request('the body is not base64: correct it, or send it with "encoding": "text"') from None
