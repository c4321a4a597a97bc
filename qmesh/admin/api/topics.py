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
from qmesh.broker.inspection import Groups, View
from qmesh.protocols.rocketmq.server.sending import DELAY_MS_MAX

routes = Routes()

_Positive = Annotated[int, Meta(ge=1, lt=10**18)]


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
    delay_ms: Annotated[int, Meta(ge=0, le=DELAY_MS_MAX)] = 0


class Reset(msgspec.Struct, forbid_unknown_fields=True):
    topic: str
    to: inspection.ResetTarget


@routes.get("/api/topics", requires=authorization.login)
async def list_topics(call: Call) -> object:
    scope, topics = scope_of(call), {topic.name: topic for topic in call.broker.topics}

    def describe(name: str) -> View | None:
        is_seen = authorization.sees(call.user, *scope.topic(name))
        return inspection.describe_topic(scope.front, topics[name]) if is_seen else None

    return await page_by_key(call, topics, describe)


@routes.get("/api/topics/{topic}", requires=authorization.scope_of("topic"))
def show_topic(call: Call, topic: str) -> object:
    scope, found = scope_of(call), topic_named(call, topic)
    groups = [
        each for each in inspection.groups_of(scope.front, found) if authorization.sees(call.user, *scope.group(each))
    ]
    return inspection.describe_topic(scope.front, found) | {
        "offsets": [{"partition": each.index, "first": each.first, "end": each.end} for each in found.partitions],
        "lags": [{"group": group, "lag": found.lag(group)} for group in groups],
    }


@routes.put("/api/topics/{topic}", requires=authorization.may(Right.CONFIGURE, "topic"))
def declare_topic(call: Call, topic: str) -> Reply:
    before, given = call.broker.topics.get(topic), msgspec.structs.asdict(call.json(TopicChange))
    changes = {name: value for name, value in given.items() if value is not UNSET}
    scope_of(call).front.declare(topic, attrs.evolve(before.settings if before else TopicSettings(), **changes))
    return put_reply(existed=before is not None)


@routes.delete("/api/topics/{topic}", requires=authorization.may(Right.CONFIGURE, "topic"))
def delete_topic(call: Call, topic: str) -> None:
    call.broker.topics.delete(topic_named(call, topic).name)


# Reading a topic takes nothing from its other readers, so unlike with a queue that right isn't enough.
@routes.delete("/api/topics/{topic}/contents", requires=authorization.may(Right.CONFIGURE, "topic"))
def purge_topic(call: Call, topic: str) -> object:
    return {"purged": topic_named(call, topic).purge()}


@routes.post("/api/topics/{topic}/send", requires=authorization.may(Right.WRITE, "topic"))
def send(call: Call, topic: str) -> object:
    broker, found, wanted = call.broker, topic_named(call, topic), call.json(Send)
    message = scope_of(call).front.compose(found, _body_of(wanted), wanted.tag, wanted.keys, wanted.properties)
    index = _next_partition(found) if wanted.partition is None else wanted.partition
    offset = None
    if wanted.delay_ms:
        found.publish_at(broker.scheduler.due_after(wanted.delay_ms), index, message)
    else:
        offset = found.publish(index, message)
    message_id = broker.codecs.decode(message).message_id
    return {"message_id": message_id, "position": message.position, "partition": index, "offset": offset}


@routes.get("/api/groups", requires=authorization.login)
async def list_groups(call: Call) -> object:
    scope = scope_of(call)
    groups = Groups(call.broker, scope.front)

    def describe(name: str) -> View | None:
        is_seen = authorization.sees(call.user, *scope.group(name))
        return groups.describe(name, _seen_topics(call, groups, name)) if is_seen else None

    return await page_by_key(call, groups.names, describe)


@routes.get("/api/groups/{group}", requires=authorization.scope_of("group"))
def show_group(call: Call, group: str) -> object:
    groups = Groups(call.broker, scope_of(call).front)
    groups.check_exists(group)
    return groups.detail(group, _seen_topics(call, groups, group))


@routes.post("/api/groups/{group}/reset", requires=authorization.may(Right.READ, "group"))
async def reset_offsets(call: Call, group: str) -> object:
    scope, wanted = scope_of(call), call.json(Reset)
    call.user.check(Right.READ, *scope.topic(wanted.topic))
    Groups(call.broker, scope.front).check_exists(group)
    return await inspection.reset_offsets(scope.front, group, topic_named(call, wanted.topic), wanted.to)


def _seen_topics(call: Call, groups: Groups, group: str) -> list[Topic]:
    scope = scope_of(call)
    return [topic for topic in groups.topics_of(group) if authorization.sees(call.user, *scope.topic(topic.name))]


def _next_partition(topic: Topic) -> int:
    return sum(partition.stream.next_offset for partition in topic.partitions) % topic.settings.partition_count


def _body_of(wanted: Send) -> bytes:
    try:
        return base64.b64decode(wanted.body, validate=True) if wanted.encoding == "base64" else wanted.body.encode()
    except ValueError:
        raise bad_request('the body is not base64: correct it, or send it with "encoding": "text"') from None
