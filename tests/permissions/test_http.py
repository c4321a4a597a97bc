"""Every HTTP route, with who may use it. A route that isn't in the table fails the test."""

import re
from urllib.parse import quote, urlencode

from qmesh.broker import Connection, MemoryDisk, Permission, TopicSettings
from qmesh.broker.policies import Policy, PolicyKind
from qmesh.net import EmbeddedChannel
from tests.admin.harness import HERE, NEARBY, PASSWORD, ROUTES
from tests.admin.inspection.harness import InspectionTestCase

ANYONE, LOGIN, VHOST, MONITOR, ADMINISTRATOR = "anyone", "login", "vhost", "monitor", "administrator"
POLICYMAKER = "policymaker"
QUEUE, SOURCE, TARGET = "hidden-queue", "hidden-source", "hidden-target"
TOPIC, GROUP = "qmesh.topic.hidden-topic", "qmesh.group.hidden-group"
DEAD_TOPIC = "%DLQ%hidden-group"
H, BUS_DEAD, BUS_LATER = "/api/handlers/{bus}/{handler}", "qmesh.topic.qmesh-dead-b", "qmesh.topic.qmesh-later-b"
BODY = b"the-secret-body"


def see(*names):
    """Any right on each of them, or the monitoring tag."""
    return {"see": names}


def rights(configure=(), write=(), read=()):
    """Exactly these, and no tag will do but administrator."""
    return {"configure": configure, "write": write, "read": read}


Q, X = "/api/queues/{vhost}/{queue}", "/api/exchanges/{vhost}/{exchange}"
TO_Q, TO_X = "/api/bindings/{vhost}/e/{exchange}/q/{queue}", "/api/bindings/{vhost}/e/{exchange}/e/{destination}"
T, G = "/api/topics/{topic}", "/api/groups/{group}"
PARAMETER, TOPIC_PERMISSION = "/api/parameters/{component}/{vhost}/{parameter}", "/api/topic-permissions/{vhost}/{user}"
HEALTH_CHECKS = [
    *("alarms", "local-alarms", "virtual-hosts", "is-in-service", "ready-to-serve-clients", "node-is-quorum-critical"),
    *("certificate-expiration/{within}/{unit}", "port-listener/{port}", "protocol-listener/{protocols}"),
    *("below-node-connection-limit", "quorum-queues-without-elected-leaders/all-vhosts"),
    *("metadata-store/initialized", "metadata-store/initialized/with-data"),
]

TABLE = {
    "GET /healthz": ANYONE,
    "GET /livez": ANYONE,
    "GET /readyz": ANYONE,
    "POST /api/reload": ADMINISTRATOR,
    "GET /api/cluster": MONITOR,
    "POST /api/cluster/switchover": ADMINISTRATOR,
    "POST /api/cluster/switchover/{node}": ADMINISTRATOR,
    "DELETE /api/cluster/members/{node}": ADMINISTRATOR,
    "GET /metrics": MONITOR,
    "GET /metrics/per-object": MONITOR,
    "GET /metrics/detailed": MONITOR,
    **{f"GET /api/health/checks/{check}": LOGIN for check in HEALTH_CHECKS},
    "GET /api/healthchecks/node": LOGIN,
    "GET /api/version": LOGIN,
    "GET /api/auth": LOGIN,
    "GET /api/extensions": LOGIN,
    "GET /api/feature-flags": LOGIN,
    "PUT /api/feature-flags/{flag}/enable": ADMINISTRATOR,
    "GET /api/deprecated-features": LOGIN,
    "GET /api/deprecated-features/used": LOGIN,
    "POST /api/rebalance/queues": ADMINISTRATOR,
    "PUT /api/cluster-name": ADMINISTRATOR,
    "GET /api/global-parameters": LOGIN,
    "GET /api/global-parameters/{parameter}": LOGIN,
    "PUT /api/global-parameters/{parameter}": ADMINISTRATOR,
    "DELETE /api/global-parameters/{parameter}": ADMINISTRATOR,
    f"GET {PARAMETER}": VHOST,
    f"PUT {PARAMETER}": ADMINISTRATOR,
    f"DELETE {PARAMETER}": ADMINISTRATOR,
    "GET /api/aliveness-test/{vhost}": VHOST,
    "GET /api/overview": LOGIN,
    "GET /api/whoami": LOGIN,
    "GET /api/cluster-name": LOGIN,
    "GET /api/nodes": MONITOR,
    "GET /api/nodes/{node}": MONITOR,
    "GET /api/queues": LOGIN,
    "GET /api/queues/detailed": LOGIN,
    "GET /api/queues/{vhost}": VHOST,
    f"GET {Q}": see(QUEUE),
    f"PUT {Q}": rights(configure=[QUEUE]),
    f"DELETE {Q}": rights(configure=[QUEUE]),
    f"DELETE {Q}/contents": rights(read=[QUEUE]),
    f"GET {Q}/bindings": see(QUEUE),
    f"POST {Q}/get": rights(read=[QUEUE]),
    f"POST {Q}/import": ADMINISTRATOR,
    f"GET {Q}/messages": rights(read=[QUEUE]),
    f"GET {Q}/tail": rights(read=[QUEUE]),
    f"GET {Q}/dead-letters": rights(read=[QUEUE]),
    f"POST {Q}/dead-letters/replay": rights(read=[QUEUE]),
    "GET /api/exchanges": LOGIN,
    "GET /api/exchanges/{vhost}": VHOST,
    f"GET {X}": see(SOURCE),
    f"PUT {X}": rights(configure=[SOURCE]),
    f"DELETE {X}": rights(configure=[SOURCE]),
    f"GET {X}/bindings/source": see(SOURCE),
    f"GET {X}/bindings/destination": see(SOURCE),
    f"POST {X}/publish": rights(write=[SOURCE]),
    "GET /api/bindings": LOGIN,
    "GET /api/bindings/{vhost}": VHOST,
    f"GET {TO_Q}": see(SOURCE, QUEUE),
    f"POST {TO_Q}": rights(write=[QUEUE], read=[SOURCE]),
    f"GET {TO_Q}/{{key}}": see(SOURCE, QUEUE),
    f"DELETE {TO_Q}/{{key}}": rights(write=[QUEUE], read=[SOURCE]),
    f"GET {TO_X}": see(SOURCE, TARGET),
    f"POST {TO_X}": rights(write=[TARGET], read=[SOURCE]),
    f"GET {TO_X}/{{key}}": see(SOURCE, TARGET),
    f"DELETE {TO_X}/{{key}}": rights(write=[TARGET], read=[SOURCE]),
    "GET /api/connections": LOGIN,
    "GET /api/connections/{connection}": MONITOR,  # another user's, as are the next three
    "GET /api/connections/{connection}/channels": MONITOR,
    "GET /api/connections/{connection}/consumers": MONITOR,
    "DELETE /api/connections/{connection}": ADMINISTRATOR,
    "GET /api/connections/username/{user}": MONITOR,
    "DELETE /api/connections/username/{user}": ADMINISTRATOR,
    "GET /api/channels": LOGIN,
    "GET /api/channels/{channel}": MONITOR,
    "GET /api/vhosts/{vhost}/channels": VHOST,
    "GET /api/consumers": LOGIN,
    "GET /api/consumers/{vhost}": VHOST,
    "GET /api/vhosts": LOGIN,
    "GET /api/vhosts/{vhost}": VHOST,
    "PUT /api/vhosts/{vhost}": ADMINISTRATOR,
    "DELETE /api/vhosts/{vhost}": ADMINISTRATOR,
    "GET /api/vhosts/{vhost}/connections": VHOST,
    "GET /api/vhosts/{vhost}/permissions": ADMINISTRATOR,
    "POST /api/vhosts/{vhost}/deletion/protection": ADMINISTRATOR,
    "DELETE /api/vhosts/{vhost}/deletion/protection": ADMINISTRATOR,
    "POST /api/vhosts/{vhost}/start/{node}": ADMINISTRATOR,
    "GET /api/vhosts/{vhost}/topic-permissions": ADMINISTRATOR,
    "GET /api/users/{user}/topic-permissions": ADMINISTRATOR,
    "GET /api/topic-permissions": ADMINISTRATOR,
    **{f"{method} {TOPIC_PERMISSION}": ADMINISTRATOR for method in ("GET", "PUT", "DELETE")},
    "GET /api/users": ADMINISTRATOR,
    "GET /api/users/without-permissions": ADMINISTRATOR,
    "POST /api/users/bulk-delete": ADMINISTRATOR,
    "GET /api/users/{user}": ADMINISTRATOR,
    "PUT /api/users/{user}": ADMINISTRATOR,
    "DELETE /api/users/{user}": ADMINISTRATOR,
    "GET /api/users/{user}/permissions": ADMINISTRATOR,
    "GET /api/permissions": ADMINISTRATOR,
    "GET /api/permissions/{vhost}/{user}": ADMINISTRATOR,
    "PUT /api/permissions/{vhost}/{user}": ADMINISTRATOR,
    "DELETE /api/permissions/{vhost}/{user}": ADMINISTRATOR,
    "GET /api/definitions": ADMINISTRATOR,
    "POST /api/definitions": ADMINISTRATOR,
    "GET /api/definitions/{vhost}": ADMINISTRATOR,
    "POST /api/definitions/{vhost}": ADMINISTRATOR,
    "GET /api/policies": LOGIN,
    "GET /api/policies/{vhost}": VHOST,
    "GET /api/policies/{vhost}/{policy}": VHOST,
    "PUT /api/policies/{vhost}/{policy}": POLICYMAKER,
    "DELETE /api/policies/{vhost}/{policy}": POLICYMAKER,
    "GET /api/operator-policies": LOGIN,
    "GET /api/operator-policies/{vhost}": VHOST,
    "GET /api/operator-policies/{vhost}/{policy}": VHOST,
    "PUT /api/operator-policies/{vhost}/{policy}": ADMINISTRATOR,
    "DELETE /api/operator-policies/{vhost}/{policy}": ADMINISTRATOR,
    "GET /api/parameters": LOGIN,
    "GET /api/parameters/{component}": LOGIN,
    "GET /api/parameters/{component}/{vhost}": VHOST,
    "GET /api/vhost-limits": LOGIN,
    "GET /api/vhost-limits/{vhost}": VHOST,
    "PUT /api/vhost-limits/{vhost}/{limit}": ADMINISTRATOR,
    "DELETE /api/vhost-limits/{vhost}/{limit}": ADMINISTRATOR,
    "GET /api/user-limits": ADMINISTRATOR,
    "GET /api/user-limits/{user}": ADMINISTRATOR,
    "PUT /api/user-limits/{user}/{limit}": ADMINISTRATOR,
    "DELETE /api/user-limits/{user}/{limit}": ADMINISTRATOR,
    "GET /api/topics": LOGIN,
    f"GET {T}": see(TOPIC),
    f"PUT {T}": rights(configure=[TOPIC]),
    f"DELETE {T}": rights(configure=[TOPIC]),
    f"DELETE {T}/contents": rights(configure=[TOPIC]),
    f"POST {T}/send": rights(write=[TOPIC]),
    f"GET {T}/messages": rights(read=[TOPIC]),
    f"GET {T}/tail": rights(read=[TOPIC]),
    f"GET {T}/dead-letters": rights(read=[GROUP]),
    f"POST {T}/dead-letters/replay": rights(read=[GROUP], write=[GROUP]),
    "GET /api/handlers": LOGIN,
    f"GET {H}/dead-letters": rights(read=[BUS_DEAD]),
    f"POST {H}/dead-letters/replay": rights(read=[BUS_DEAD], write=[BUS_DEAD, BUS_LATER]),
    "GET /api/groups": LOGIN,
    f"GET {G}": see(GROUP),
    f"POST {G}/reset": rights(read=[GROUP, TOPIC]),
    "GET /api/dead-letters": LOGIN,
    "GET /api/delayed": LOGIN,
    "DELETE /api/delayed/{position}": rights(read=[TOPIC], write=[TOPIC]),
    "GET /api/trace": LOGIN,
    "GET /api/messages/{position}": rights(read=[TOPIC]),
    "GET /api/messages/{position}/body": rights(read=[TOPIC]),
    "GET /api/disk": MONITOR,
    "GET /api/backup": ADMINISTRATOR,
}
CONSOLE = {
    "GET /static/{file}": ANYONE,
    "GET /login": ANYONE,
    "POST /login": ANYONE,
    "POST /logout": ANYONE,
    "GET /done": LOGIN,
    "GET /": LOGIN,
    "GET /queues": LOGIN,
    "GET /queue": see(QUEUE),
    "GET /queue/purge": rights(read=[QUEUE]),
    "POST /queue/purge": rights(read=[QUEUE]),
    "GET /queue/messages": rights(read=[QUEUE]),
    "GET /queue/dead-letters": rights(read=[QUEUE]),
    "POST /queue/dead-letters/replay": rights(read=[QUEUE]),
    "GET /policies": LOGIN,
    "GET /topics": LOGIN,
    "GET /topic": see(TOPIC),
    "GET /topic/messages": rights(read=[TOPIC]),
    "GET /topic/dead-letters": TABLE[f"GET {T}/dead-letters"],
    "POST /topic/dead-letters/replay": TABLE[f"POST {T}/dead-letters/replay"],
    "GET /handler/dead-letters": TABLE[f"GET {H}/dead-letters"],
    "POST /handler/dead-letters/replay": TABLE[f"POST {H}/dead-letters/replay"],
    "GET /groups": LOGIN,
    "GET /group": see(GROUP),
    "GET /connections": LOGIN,
    "GET /trace": LOGIN,
    "GET /delayed": LOGIN,
    "POST /delayed/cancel": rights(read=[TOPIC], write=[TOPIC]),
    "GET /dead-letters": LOGIN,
    "GET /disk": MONITOR,
    "GET /message": rights(read=[TOPIC]),
    "GET /message/body": rights(read=[TOPIC]),
    "GET /exchanges": LOGIN,
    "GET /exchange": see(SOURCE),
    "GET /connection": MONITOR,
    "GET /users": ADMINISTRATOR,
    "GET /user": ADMINISTRATOR,
}
FORMS = {  # who may send each, who may open it if that differs, and its fields
    "/queues/declare": (rights(configure=["new"]), LOGIN, {"vhost": "/", "name": "new"}),
    "/queue/delete": (rights(configure=[QUEUE]), None, {}),
    "/queue/bind": (rights(write=[QUEUE], read=[SOURCE]), rights(write=[QUEUE]), {"exchange": SOURCE}),
    "/queue/publish": (rights(write=["amq.default"]), None, {}),
    "/exchanges/declare": (rights(configure=["new"]), LOGIN, {"vhost": "/", "name": "new"}),
    "/exchange/delete": (rights(configure=[SOURCE]), None, {}),
    "/exchange/bind": (rights(write=[QUEUE], read=[SOURCE]), rights(read=[SOURCE]), {"destination": QUEUE}),
    "/exchange/publish": (rights(write=[SOURCE]), None, {"routing_key": "k"}),
    "/binding/delete": (rights(write=[QUEUE], read=[SOURCE]), None, {}),
    "/topics/declare": (rights(configure=["qmesh.topic.new"]), LOGIN, {"name": "new"}),
    "/topic/delete": (rights(configure=[TOPIC]), None, {}),
    "/topic/publish": (rights(write=[TOPIC]), None, {"body": "x"}),
    "/group/reset": (rights(read=[GROUP, TOPIC]), rights(read=[GROUP]), {"topic": "hidden-topic", "to": "latest"}),
    "/connection/close": (ADMINISTRATOR, None, {}),
    "/users/add": (ADMINISTRATOR, None, {"name": "new"}),
    **{f"/user/{action}": (ADMINISTRATOR, None, {}) for action in ("edit", "delete", "permit", "forbid")},
}
CONSOLE |= {f"POST {path}": sends for path, (sends, _, _) in FORMS.items()}
CONSOLE |= {f"GET {path}": opens or sends for path, (sends, opens, _) in FORMS.items()}
TABLE |= CONSOLE

ALL = {"configure": ".*", "write": ".*", "read": ".*"}
BODIES = {
    f"POST {Q}/get": {"ackmode": "ack_requeue_false"},
    f"POST {Q}/import": [],
    f"PUT {X}": {"type": "topic"},
    f"POST {X}/publish": {"routing_key": "k", "payload": ""},
    f"POST {TO_Q}": {"routing_key": "new"},
    f"POST {TO_X}": {"routing_key": "new"},
    f"POST {Q}/dead-letters/replay": {"all": True},
    f"POST {T}/dead-letters/replay": {"all": True},
    f"POST {H}/dead-letters/replay": {"all": True},
    f"POST {T}/send": {"body": "x"},
    f"POST {G}/reset": {"topic": "hidden-topic", "to": "latest"},
    "PUT /api/permissions/{vhost}/{user}": ALL,
    "PUT /api/policies/{vhost}/{policy}": {"pattern": "", "definition": {"max-length": 9}},
    "PUT /api/operator-policies/{vhost}/{policy}": {"pattern": "", "definition": {"max-length": 9}},
    "PUT /api/vhost-limits/{vhost}/{limit}": {"value": 9},
    "PUT /api/user-limits/{user}/{limit}": {"value": 9},
    f"PUT {PARAMETER}": {"value": {"pattern": "", "definition": {"max-length": 9}}},
    "POST /api/users/bulk-delete": {"users": ["hidden-user"]},
    "POST /login": urlencode({"user": "root", "password": PASSWORD}).encode(),
    **{f"POST {path}": urlencode(fields).encode() for path, (_, _, fields) in FORMS.items()},
    "POST /api/definitions": {"queues": [{"name": "new"}]},
    "POST /api/definitions/{vhost}": {"queues": [{"name": "new"}]},
}
QUERIES = {
    "GET /api/trace": "?key=k",
    "GET /trace": "?key=k",
    **dict.fromkeys(["POST /delayed/cancel", "GET /message", "GET /message/body"], "?position={position}"),
}
NAMES = {
    "handler": "?bus={bus}&handler={handler}&all=true",
    "queue": "?vhost={vhost}&queue={queue}&all=true",
    "exchange": "?vhost={vhost}&exchange={exchange}",
    "binding": "?vhost={vhost}&exchange={exchange}&queue={queue}&key={key}",
    "topic": "?topic={topic}&all=true",
    "group": "?group={group}",
    "connection": "?connection={connection}",
    "user": "?user={user}&vhost={vhost}",
}
QUERIES |= {route: NAMES[kind] for route in CONSOLE if (kind := route.split("/")[1]) in NAMES}
SUCCESS = {route: 303 for route in CONSOLE if route.startswith("POST")} | {"GET /done": 404}
SUCCESS |= {f"GET {TOPIC_PERMISSION}": 404, f"DELETE {TOPIC_PERMISSION}": 404}  # there are none
SUCCESS |= {"GET /api/health/checks/ready-to-serve-clients": 503}  # this broker listens only for HTTP
REFUSED_TO_ALL = {"DELETE /api/vhosts/{vhost}"}  # `/` stays
REFUSED_TO_ALL |= {f"PUT {TOPIC_PERMISSION}", "PUT /api/cluster-name"}
REFUSED_TO_ALL |= {f"{method} /api/global-parameters/{{parameter}}" for method in ("PUT", "DELETE")}
REFUSED_TO_ALL |= {route for route in TABLE if "/api/cluster/" in f"{route}/"}  # this broker is in no replica set
SAYS_NOT_FOUND = {route for route in TABLE if "{position}" in route + QUERIES.get(route, "")}  # if it may not be read

ADMINISTRATORS = [{"tags": ["administrator"]}]
MONITORS = [{"tags": ["monitoring"]}]
OUTSIDERS = [{}, {"vhost": "elsewhere"} | ALL]


def only(names):
    return "|".join(f"^{re.escape(name)}$" for name in names)


def all_but(name):
    return f"^(?!{re.escape(name)}$)"


def users_for(rule):
    """Those who are just let in, and those who are just kept out, as arguments for `add_user`."""
    if rule in (ANYONE, LOGIN):
        return OUTSIDERS, []
    if rule == VHOST:
        return [{"read": ""}, *MONITORS], OUTSIDERS
    if rule == MONITOR:
        return MONITORS, [ALL]
    if rule == POLICYMAKER:
        tagged = {"tags": [POLICYMAKER]}
        return [tagged | {"read": ""}], [ALL | MONITORS[0], *(tagged | each for each in OUTSIDERS)]
    if rule == ADMINISTRATOR:
        return [], [ALL | {"tags": ["monitoring", "management", "policymaker"]}]
    if "see" in rule:
        enough = [{right: only(rule["see"])} for right in ALL]
        return enough + MONITORS, OUTSIDERS + [dict.fromkeys(ALL, all_but(name)) for name in rule["see"]]
    lacking = [ALL | MONITORS[0] | {right: all_but(name)} for right in ALL for name in rule[right]]
    return [{right: only(rule[right]) for right in ALL}], OUTSIDERS + lacking


class HttpPermissionTests(InspectionTestCase):
    def build(self):
        """A new broker with one of everything, whose names all begin with `hidden-`."""
        self.kill()
        self.disk = MemoryDisk()
        self.start()
        elsewhere = self.broker.add_virtual_host("elsewhere")
        for host, name in (self.host, "p"), (elsewhere, "hidden-policy"):
            host.put_policies([Policy(name, "^none", {"max-length": 9}, kind=kind) for kind in PolicyKind])
        self.host.put_policies([Policy("cluster_name", "^none", {"max-length": 9}, kind=PolicyKind.OPERATOR)])
        source = self.exchange(SOURCE, "topic")
        for destination in self.declare(QUEUE), self.exchange(TARGET, "topic"):
            self.host.topology.bind(source.name, destination, "k", {})
        self.put_message(SOURCE, "k", BODY)
        self.broker.topics.declare("hidden-topic", TopicSettings()).commit("hidden-group", 0, 0)
        self.broker.topics.declare(DEAD_TOPIC, TopicSettings())
        self.fail_in_handler("b", "hidden-handler", BODY.decode())
        send = "/api/topics/hidden-topic/send"
        self.ask("POST", send, {"body": BODY.decode(), "tag": "k"})
        position = self.ask("POST", send, {"body": BODY.decode(), "delay_ms": 10**6})["position"]
        self.add_user("root", ["administrator"])
        self.add_user("hidden-user")
        self.broker.users.permit("hidden-user", "/", Permission())
        self.evictions = []
        connection = Connection(
            protocol="AMQP 0-9-1",
            channel=EmbeddedChannel(loop=self.loop, local_address=HERE, remote_address=NEARBY),
            user=self.broker.users.get("hidden-user"),
            virtual_host="/",
            evict=self.evictions.append,
            channels=lambda: {1: []},
        )
        self.broker.connections.add(connection)
        self.values = {"vhost": "/", "queue": QUEUE, "exchange": SOURCE, "destination": TARGET, "key": "k"}
        self.values |= {"topic": "hidden-topic", "group": "hidden-group", "user": "hidden-user", "policy": "p"}
        self.values |= {
            "connection": connection.name,
            "channel": f"{connection.name} (1)",
            "bus": "b",
            "handler": "hidden-handler",
            "node": "qmesh",
            "component": "operator_policy",
            "parameter": "cluster_name",
            "flag": "stream_queue",
            "within": "1",
            "unit": "days",
            "port": str(HERE.port),
            "protocols": "http",
            "limit": "max-queues",
            "position": str(position),
            "file": "console.css",
        }

    def call(self, route, user="ann", **options):
        method, path = route.split()
        values = self.values | ({"topic": DEAD_TOPIC} if "dead-letters" in path else {})
        path = re.sub(r"{(.*?)}", lambda match: quote(values[match[1]], safe=""), path + QUERIES.get(route, ""))
        headers = {"Origin": "http://localhost:15672"} if route in CONSOLE else {}
        if route in CONSOLE and method == "POST":
            path += ("&" if "?" in path else "?") + self.form_token()
        return self.request(method, path, BODIES.get(route), user=user, headers=headers, **options)

    def form_token(self):
        page = self.request("GET", f"/queue/purge?vhost=%2F&queue={QUEUE}", user="root")
        return re.search(r"once=[\w-]+", page.body.decode())[0]

    def call_as(self, route, rights):
        if "ann" in self.broker.users.accounts:
            self.broker.users.delete("ann")
        self.add_user("ann", **rights)
        self.pump()
        before = self.broker.store.position, len(self.evictions)
        response = self.call(route)
        return response, before != (self.broker.store.position, len(self.evictions))

    def test_every_route_is_in_the_table(self):
        self.assertEqual({f"{route.method} {route.path}" for route in ROUTES} ^ TABLE.keys(), set())

    def test_only_the_open_routes_answer_without_a_login(self):
        self.build()
        for route, rule in TABLE.items():
            for login in [{"user": None}, {"user": "guest"}, {"user": "root", "password": "wrong"}]:
                expected = SUCCESS.get(route, 200) if rule == ANYONE else 401
                self.assertEqual(self.call(route, **login).status, expected, (route, login))

    def test_one_right_too_few_is_refused_and_changes_nothing(self):
        self.build()
        for route, rule in TABLE.items():
            for rights in users_for(rule)[1]:
                response, changed = self.call_as(route, rights)
                self.assertIn(response.status, [401, 404] if route in SAYS_NOT_FOUND else [401], (route, rights))
                no_login = b'name="password"' if route in CONSOLE else b'"not_authorised"'
                self.assertNotIn(no_login, response.body, "the login itself must have worked")
                self.assertFalse(changed, (route, rights))

    def test_just_enough_rights_will_do(self):
        self.build()
        for route, rule in TABLE.items():
            for rights in users_for(rule)[0] + ADMINISTRATORS:
                response, _ = self.call_as(route, rights)
                expected = [400] if route in REFUSED_TO_ALL else [SUCCESS.get(route, 200), 201, 204]
                self.assertIn(response.status, expected, (route, rights, response.body))
                if not route.startswith("GET"):
                    self.build()

    def test_lists_show_nothing_that_the_user_has_no_right_to(self):
        self.build()
        lists = [route for route, rule in TABLE.items() if rule in (LOGIN, VHOST) and route.startswith("GET")]
        for route in lists:
            self.assertNotIn(b"hidden-", self.call_as(route, dict.fromkeys(ALL, "^mine"))[0].body, route)
        telling = [route for route in lists if b"hidden-" in self.call(route, "root").body]
        self.assertGreaterEqual(len(telling), 12)

    def test_a_monitor_sees_no_body(self):
        self.build()
        gets = [route for route in TABLE if route.startswith("GET")]
        self.assertEqual([route for route in gets if BODY in self.call_as(route, MONITORS[0])[0].body], [])
        self.assertGreaterEqual(len([route for route in gets if BODY in self.call(route, "root").body]), 7)
