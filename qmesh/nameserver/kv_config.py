"""RocketMQ's "KV config": short texts by namespace and key, which `mqadmin` writes for ordered topics.

They are stored in the broker beside the name server. One that runs alone has no data folder, and keeps them in memory.
"""

from typing import Final

from qmesh.broker.store import Store, Table
from qmesh.protocols.rocketmq.remoting import Remoting, RequestHandler
from qmesh.protocols.rocketmq.wire.bodies import KeyValues
from qmesh.protocols.rocketmq.wire.codes import Request, Response
from qmesh.protocols.rocketmq.wire.errors import Refusal, quoted
from qmesh.protocols.rocketmq.wire.fastjson import encode_body
from qmesh.protocols.rocketmq.wire.frames import Command

ITEMS_MAX: Final = 4096
ITEM_LENGTH_MAX: Final = 2048

KV_CONFIG = Table("kv_config", tuple[str, str], str)


class KVConfig:
    def __init__(self, store: Store | None) -> None:
        self._store = store
        self._in_memory: dict[tuple[str, str], str] = {}
        self._values = self._in_memory if store is None else store.table(KV_CONFIG)

    def handlers(self) -> dict[int, RequestHandler]:
        return {
            Request.PUT_KV_CONFIG: self._put,
            Request.GET_KV_CONFIG: self._get,
            Request.DELETE_KV_CONFIG: self._delete,
            Request.GET_KVLIST_BY_NAMESPACE: self._list,
        }

    def namespace(self, name: str) -> dict[str, str]:
        return {key: value for (namespace, key), value in self._values.items() if namespace == name}

    def _put(self, peer: Remoting, request: Command) -> Command | None:
        place, value = _place(request), request.text("value")
        if sum(map(len, (*place, value))) > ITEM_LENGTH_MAX:
            raise Refusal(
                Response.SYSTEM_ERROR, f"a config item holds at most {ITEM_LENGTH_MAX} characters: shorten it"
            )
        if place not in self._values and len(self._values) >= ITEMS_MAX:
            raise Refusal(
                Response.SYSTEM_ERROR, f"this name server holds its limit of {ITEMS_MAX} config items: delete some"
            )
        if self._store is None:
            self._in_memory[place] = value
        else:
            self._store.put(KV_CONFIG, place, value)
        return self._reply_when_stored(peer, request)

    def _get(self, peer: Remoting, request: Command) -> Command:
        namespace, key = place = _place(request)
        if place not in self._values:
            raise Refusal(Response.QUERY_NOT_FOUND, f"the namespace {quoted(namespace)} has no item {quoted(key)}")
        return request.reply(fields={"value": self._values[place]})

    def _delete(self, peer: Remoting, request: Command) -> Command | None:
        if self._store is None:
            self._in_memory.pop(_place(request), None)
        else:
            self._store.delete(KV_CONFIG, _place(request))
        return self._reply_when_stored(peer, request)

    def _list(self, peer: Remoting, request: Command) -> Command:
        name = request.text("namespace")
        if not (items := self.namespace(name)):
            raise Refusal(Response.QUERY_NOT_FOUND, f"the namespace {quoted(name)} has no items")
        return request.reply(body=encode_body(KeyValues(items)))

    def _reply_when_stored(self, peer: Remoting, request: Command) -> Command | None:
        if self._store is None:
            return request.reply()
        self._store.when_synced(
            lambda: peer.answer(request, request.reply()),
            lambda error: peer.refuse(request, Refusal(Response.SYSTEM_ERROR, str(error))),
        )
        return None


def _place(request: Command) -> tuple[str, str]:
    return request.text("namespace"), request.text("key")
