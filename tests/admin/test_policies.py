"""Policies and virtual hosts' settings, in the API and in definitions files."""

from qmesh.broker import policies
from tests.admin.harness import HttpTestCase

DEFINITIONS = "/api/definitions"
DEAD_LETTERS = {"dead-letter-exchange": "dlx"}


def policy(name, pattern, definition, **fields):
    return {"name": name, "pattern": pattern, "definition": definition, **fields}


def queue(name, **arguments):
    return {"name": name, "arguments": {"x-" + key.replace("_", "-"): value for key, value in arguments.items()}}


def binding(source, destination, key="", kind="queue"):
    return {"source": source, "destination": destination, "destination_type": kind, "routing_key": key}


class PolicyTests(HttpTestCase):
    def test_a_queue_shows_what_is_in_effect_beside_what_was_declared(self):
        self.declare(max_length=9)
        self.ask("PUT", "/api/policies/%2F/p", policy("p", "^q", {"max-length": 5, "expires": 9000}), status=201)
        self.ask("PUT", "/api/operator-policies/%2F/cap", policy("cap", "", {"max-length": 3}), status=201)
        self.crash()
        self.assertEqual(
            self.get("/api/queues/%2F/q?columns=arguments,policy,operator_policy,effective_policy_definition"),
            {
                "arguments": {"x-max-length": 9},
                "policy": "p",
                "operator_policy": "cap",
                "effective_policy_definition": {"max-length": 3, "expires": 9000},
            },
        )

    def test_a_refusal_names_the_key_or_the_pattern(self):
        for named, body in [("'ttl'", policy("p", "", {"ttl": 1})), ("'a(?!b)'", policy("p", "a(?!b)", DEAD_LETTERS))]:
            self.assertIn(named, self.ask("PUT", "/api/policies/%2F/p", body, status=400)["reason"])
        self.assertEqual(self.get("/api/policies"), [])

    def test_a_restart_leaves_no_pattern_for_the_first_declaration_to_compile(self):
        self.ask("PUT", "/api/policies/%2F/p", policy("p", "^q", {"max-length": 5}, **{"apply-to": "queues"}))
        self.restart()
        self.patch(policies, "compile_pattern", self.fail)
        self.assertEqual(self.declare().arguments.max_length, 5)

    def test_who_may_change_what(self):
        self.broker.add_virtual_host("other")
        self.add_user("ann", configure=".*")
        self.add_user("pam", ["policymaker"], read="^$")
        body = policy("p", "", {"max-length": 1}) | {"value": 1}
        self.ask("PUT", "/api/policies/other/p", body)
        self.ask("PUT", "/api/policies/%2F/p", body, user="pam")
        for user, path in [
            ("ann", "policies/%2F/p"),
            ("pam", "policies/other/p"),
            ("pam", "operator-policies/%2F/p"),
            ("pam", "vhost-limits/%2F/max-queues"),
        ]:
            for method in "PUT", "DELETE":
                self.ask(method, f"/api/{path}", body, status=401, user=user)
        self.assertEqual([each["vhost"] for each in self.get("/api/policies", user="ann")], ["/"])

    def test_a_virtual_host_keeps_what_a_request_leaves_out(self):
        self.ask("PUT", "/api/vhosts/v", {"default_queue_type": "lazy"}, status=400)
        self.ask("PUT", "/api/vhosts/v", {"description": "Shop", "tags": "a, b", "default_queue_type": "quorum"}, 201)
        self.ask("PUT", "/api/vhosts/v", {"tags": ["c"], "default_queue_type": ""})
        self.crash()
        expected = {"description": "Shop", "tags": ["c"], "default_queue_type": "quorum"}
        self.assertEqual(self.get("/api/vhosts/v")["metadata"], expected)
        for type, made in ("", "quorum"), ("classic", "classic"):
            self.ask("PUT", f"/api/queues/v/{made}", {"type": type})
            self.assertEqual(self.get(f"/api/queues/v/{made}")["type"], made)


class ImportTests(HttpTestCase):
    def left_out(self, file, query=""):
        self.report = self.ask("POST", DEFINITIONS + query, file)
        return [f"{each['kind']} {each['name']}" for each in self.report["not_imported"]]

    def test_a_rejected_message_is_dead_lettered_by_the_imported_policy(self):
        file = {
            "policies": [policy("dead", r"^(?!.*\.dead$)", DEAD_LETTERS, **{"apply-to": "queues"})],
            "queues": [queue("jobs"), queue("jobs.dead")],
            "exchanges": [{"name": "dlx", "type": "fanout"}],
            "bindings": [binding("dlx", "jobs.dead")],
        }
        self.assertEqual(self.left_out(file), [])
        self.put_message("", "jobs")
        self.ask("POST", "/api/queues/%2F/jobs/get", {"count": 1, "ackmode": "reject_requeue_false"})
        self.assertEqual(self.get("/api/queues/%2F/jobs.dead")["messages"], 1)

    def test_an_outranked_policy_never_holds_for_a_moment(self):
        self.declare()
        self.put_message("", "q")
        policies = [policy("low", "", {"max-length": 0}), *(policy(f"p{n}", "^x", DEAD_LETTERS) for n in range(300))]
        self.left_out({"policies": [*policies, policy("high", "", DEAD_LETTERS, priority=1)]})
        self.assertEqual(self.get("/api/queues/%2F/q")["messages"], 1)

    def test_what_would_lack_its_policy_is_left_out_unless_the_part_is_asked_for(self):
        file = {
            "policies": [
                policy("federated", "^f", {"federation-upstream": "far", "max-length": 5}),
                policy("better", "^fine", {"max-length": 7}, priority=1),
            ],
            "queues": [queue("far"), queue("fine"), queue("other")],
        }
        self.assertEqual(self.left_out(file), ["policy federated", "queue far"])
        self.assertIn("'federated'", self.report["not_imported"][1]["reason"])
        self.assertEqual(list(self.host.queues), ["fine", "other"])
        self.assertEqual(self.left_out(file, "?partial=true"), [])
        self.assertIn("'federation-upstream'", self.report["warnings"][0]["reason"])
        self.assertEqual(self.host.queues["far"].arguments.max_length, 5)

    def test_a_policy_that_cannot_be_read_may_be_for_any_queue(self):
        things = {"queues": [queue("q")], "exchanges": [{"name": "x"}]}
        file = things | {"policies": [policy("odd", r"(a)\1", DEAD_LETTERS)]}
        self.assertEqual(self.left_out(file), ["policy odd", "queue q"])
        cap = {"component": "operator_policy", "name": "cap", "value": 5}
        self.assertEqual(self.left_out(things | {"parameters": [cap]}), ["operator policy cap", "queue q"])
        self.assertEqual(self.left_out(file, "?partial=true"), ["policy odd"])
        self.assertEqual([each["name"] for each in self.report["warnings"]], ["q"])

    def test_a_queue_whose_dead_letters_would_be_lost_is_left_out(self):
        file = {
            "exchanges": [
                {"name": "odd", "type": "x-unheard-of"},
                {"name": "dlx"},
                {"name": "outer", "type": "fanout"},
            ],
            "queues": [
                queue("far", dead_letter_exchange="", dead_letter_routing_key="near"),
                queue("near", dead_letter_exchange="dlx", dead_letter_routing_key="bad"),
                queue("chained", dead_letter_exchange="outer"),
                queue("safe", dead_letter_exchange="dlx", dead_letter_routing_key="good"),
                queue("bad", message_deduplication=True),
                queue("good"),
            ],
            "bindings": [
                binding("dlx", "bad", "bad"),
                binding("dlx", "good", "good"),
                binding("outer", "odd", "", "exchange"),
            ],
        }
        self.left_out(file)
        self.assertEqual(list(self.host.queues), ["safe", "good"])

    def test_an_export_of_either_kind_brings_everything_back(self):
        self.ask("PUT", "/api/vhosts/v")
        self.ask("PUT", "/api/queues/v/q1")
        self.ask("PUT", "/api/vhosts/v", {"description": "Shop", "default_queue_type": "quorum"})
        self.ask("PUT", "/api/policies/v/p", policy("p", "^q", DEAD_LETTERS, priority=3))
        self.ask("PUT", "/api/operator-policies/v/p", policy("p", "^q", {"max-length": 1}))
        self.ask("PUT", "/api/queues/v/q2")
        self.ask("PUT", "/api/vhost-limits/v/max-queues", {"value": 1})
        whole = self.get(DEFINITIONS)
        self.assertEqual([len(whole[section]) for section in ("policies", "parameters", "queues")], [1, 2, 2])
        for path in "", "/v":
            file = self.get(DEFINITIONS + path)
            self.ask("DELETE", "/api/vhosts/v")
            self.ask("PUT", "/api/vhosts/v")
            self.assertEqual(self.left_out(file, path), [])
            self.assertEqual(self.get(DEFINITIONS), whole)
            self.assertEqual([each["type"] for each in self.get("/api/queues/v")], ["classic", "quorum"])
