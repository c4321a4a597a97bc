import json

from twisted.logger import LogLevel, capturedLogs, formatEvent

from qmesh.broker import Users
from qmesh.nameserver import NameServer, kv_config, routes
from qmesh.net import Address, EmbeddedEventLoop
from qmesh.protocols.rocketmq.wire.bodies import ClusterInfo, DataVersion, RegisterBroker, TopicList, TopicRoute
from qmesh.protocols.rocketmq.wire.codes import Perm, Request, Response
from qmesh.protocols.rocketmq.wire.fastjson import decode_body, encode_body
from qmesh.testing import TestCase
from tests.broker.harness import CoreTestCase
from tests.nameserver.support import Peer, Topics

A, B = "192.0.2.10:10911", "192.0.2.11:10911"


class NameServerCase(TestCase):
    def setUp(self):
        self.loop = EmbeddedEventLoop()
        self.names = NameServer(self.loop, Users(self.loop, self.loop, allow_anonymous=True))
        self.names.start()

    def peer(self, **addresses):
        return Peer(self.names, self.loop, **addresses)

    def register(self, name="a", address=A, topics=None, peer=None, data_version=None, **fields):
        configs = Topics(**topics or {"orders": 4}).topic_configs()
        configs.data_version = data_version or DataVersion()
        header = {"clusterName": "main", "brokerName": name, "brokerAddr": address, "brokerId": 0} | fields
        return (peer or self.peer()).ask(Request.REGISTER_BROKER, encode_body(RegisterBroker(configs)), **header)

    def topic_list(self, code=Request.GET_ALL_TOPIC_LIST_FROM_NAMESERVER, **fields):
        return decode_body(self.peer().ask(code, **fields).body, TopicList).topic_list

    def assert_refused(self, response, words, code=Response.SYSTEM_ERROR):
        self.assertEqual(response.code, code)
        self.assertIn(words, response.remark)


class RouteTests(NameServerCase):
    def test_route_names_every_broker_with_the_topic(self):
        self.register("a", A, {"orders": 4, "mail": 1})
        self.register("b", B, {"orders": 8})
        self.assertEqual(self.peer().addresses("orders"), {"a": {0: A}, "b": {0: B}})
        self.assertEqual(self.peer().queue_counts("orders"), {"a": 4, "b": 8})
        self.assertEqual(self.peer().addresses("mail"), {"a": {0: A}})

    def test_unknown_topic(self):
        response = self.peer().ask(Request.GET_ROUTEINFO_BY_TOPIC, topic="nothing")
        self.assert_refused(response, "'nothing'", Response.TOPIC_NOT_EXIST)

    def test_broker_ids_are_quoted_only_for_clients_that_can_read_them(self):
        self.register()
        for asker, key in [
            ({"version": 317}, b"0"),
            ({"version": 401}, b'"0"'),
            ({"version": 317, "acceptStandardJsonOnly": "true"}, b'"0"'),
        ]:
            body = self.peer().ask(Request.GET_ROUTEINFO_BY_TOPIC, topic="orders", **asker).body
            self.assertIn(b'"brokerAddrs":{%s:"%s"}' % (key, A.encode()), body)

    def test_clusters_and_their_topics(self):
        self.register("a", A, {"orders": 4})
        self.register("b", B, {"mail": 4}, clusterName="other")
        info = decode_body(self.peer().ask(Request.GET_BROKER_CLUSTER_INFO).body, ClusterInfo)
        self.assertEqual(info.cluster_addr_table, {"main": ["a"], "other": ["b"]})
        self.assertEqual(info.broker_addr_table["b"].broker_addrs, {0: B})
        self.assertEqual(self.topic_list(), ["mail", "orders"])
        self.assertEqual(self.topic_list(Request.GET_TOPICS_BY_CLUSTER, cluster="other"), ["mail"])
        self.assertEqual(self.topic_list(Request.GET_SYSTEM_TOPIC_LIST_FROM_NS), ["a", "b", "main", "other"])

    def test_topic_is_deleted_from_one_cluster_or_all(self):
        self.register("a", A)
        self.register("b", B, clusterName="other")
        self.peer().ask(Request.DELETE_TOPIC_IN_NAMESRV, topic="orders", clusterName="main")
        self.assertEqual(self.peer().addresses("orders"), {"b": {0: B}})
        self.peer().ask(Request.DELETE_TOPIC_IN_NAMESRV, topic="orders")
        self.assertEqual(self.topic_list(), [])

    def test_drained_broker_stays_read_only_until_told_otherwise(self):
        self.register()
        response = self.peer().ask(Request.WIPE_WRITE_PERM_OF_BROKER, brokerName="a")
        self.assertEqual(response.fields, {"wipeTopicCount": "1"})
        self.register(data_version=DataVersion(counter=2))
        self.assertEqual(self.peer().route("orders").queue_datas[0].perm, Perm.READ)
        self.peer().ask(Request.ADD_WRITE_PERM_OF_BROKER, brokerName="a")
        self.assertEqual(self.peer().route("orders").queue_datas[0].perm, Perm.READ_WRITE)

    def test_settings_cannot_be_changed_over_the_wire(self):
        self.assert_refused(self.peer().ask(318, b"listenPort=1"), "318", Response.REQUEST_CODE_NOT_SUPPORTED)


class OrderQueueTests(NameServerCase):
    def setUp(self):
        super().setUp()
        self.register("b", B, {"orders": 8})
        self.leaver = self.peer()
        self.register("a", A, peer=self.leaver)

    def order_queues(self):
        response = self.peer().ask(Request.GET_ROUTEINFO_BY_TOPIC, topic="orders", withOrderQueues="true")
        return decode_body(response.body, TopicRoute).order_topic_conf

    def test_a_broker_that_is_down_is_listed_for_those_who_ask(self):
        self.assertIsNone(self.order_queues())
        self.leaver.finish()
        self.assertEqual(self.order_queues(), "a:4;b:8")
        self.assertIsNone(self.peer().route("orders").order_topic_conf)
        self.register("a", A)
        self.assertIsNone(self.order_queues())

    def test_so_is_one_that_has_only_a_slave(self):
        self.register("a", "192.0.2.12:10911", brokerId=1)
        self.leaver.finish()
        self.assertEqual(self.order_queues(), "a:4;b:8")

    def test_wiping_its_write_permission_retires_it(self):
        self.leaver.finish()
        self.peer().ask(Request.WIPE_WRITE_PERM_OF_BROKER, brokerName="a")
        self.assertIsNone(self.order_queues())

    def test_a_topic_made_anew_does_without_it(self):
        self.leaver.finish()
        self.peer().ask(Request.DELETE_TOPIC_IN_NAMESRV, topic="orders")
        self.register("b", B)
        self.assertIsNone(self.order_queues())

    def test_only_so_many_are_remembered(self):
        self.patch(routes, "NODES_MAX", 2)
        self.leaver.finish()
        for name in "cd":
            self.register(name, A, peer=(peer := self.peer()))
            peer.finish()
        self.assertEqual(self.order_queues(), "b:8;c:4;d:4")


class RegistrationTests(NameServerCase):
    def test_partial_registration_keeps_other_topics_and_a_complete_one_does_not(self):
        self.register(topics={"orders": 4})
        self.register(topics={"mail": 1})
        self.assertEqual(self.topic_list(), ["mail", "orders"])
        self.register(topics={"mail": 2}, listsAllTopics="true")
        self.assertEqual(self.topic_list(), ["mail"])
        self.assertEqual(self.peer().queue_counts("mail"), {"a": 2})

    def test_single_topic_is_added_to_known_brokers_only(self):
        self.register()
        queues = [routes.QueueData(name, 2, 2, Perm.READ_WRITE) for name in ("a", "stranger")]
        self.peer().ask(Request.REGISTER_TOPIC_IN_NAMESRV, encode_body(TopicRoute([], queues)), topic="mail")
        self.assertEqual(self.peer().queue_counts("mail"), {"a": 2})

    def test_silent_broker_expires(self):
        broker = self.peer()
        self.register(peer=broker)
        for _ in range(2):
            self.assertEqual(self.topic_list(), ["orders"])
            self.loop.advance(63)
            broker.ask(Request.GET_BROKER_CLUSTER_INFO)  # Keeps the connection open, but renews nothing.
        self.assertEqual(self.topic_list(), [])

    def test_heartbeats_and_version_checks_renew(self):
        broker, known = self.peer(), DataVersion(5, 1)
        self.register(peer=broker, data_version=known)
        for code in [Request.BROKER_HEARTBEAT, Request.QUERY_DATA_VERSION] * 2:
            self.loop.advance(100)
            response = broker.ask(code, encode_body(known), clusterName="main", brokerAddr=A)
        self.assertEqual(self.topic_list(), ["orders"])
        self.assertEqual(response.fields, {"changed": "false"})
        response = broker.ask(
            Request.QUERY_DATA_VERSION, encode_body(DataVersion(5, 2)), clusterName="main", brokerAddr=A
        )
        self.assertEqual((response.fields, decode_body(response.body, DataVersion)), ({"changed": "true"}, known))

    def test_broker_goes_with_its_latest_connection(self):
        old, new = self.peer(), self.peer()
        self.register(peer=old)
        self.register(peer=new)
        old.finish()
        self.assertEqual(self.topic_list(), ["orders"])
        new.finish()
        self.assertEqual(self.topic_list(), [])

    def test_unregistering_removes_only_that_address(self):
        self.register("a", A)
        self.register("b", B)
        self.peer().ask(Request.UNREGISTER_BROKER, clusterName="main", brokerName="a", brokerAddr=A, brokerId=0)
        self.assertEqual(self.peer().addresses("orders"), {"b": {0: B}})

    def test_slave_learns_of_its_master_outlives_it_and_can_replace_it(self):
        master = self.peer()
        self.register(peer=master, haServerAddr="192.0.2.10:10912")
        response = self.register(address=B, topics={"stale": 1}, brokerId=1)
        self.assertEqual(response.fields, {"masterAddr": A, "haServerAddr": "192.0.2.10:10912"})
        self.assertEqual(self.topic_list(), ["orders"])
        members = self.peer().ask(Request.GET_BROKER_MEMBER_GROUP, clusterName="main", brokerName="a")
        self.assertEqual(decode_body(members.body, dict)["brokerMemberGroup"]["brokerAddrs"], {"0": A, "1": B})
        master.finish()
        self.assertEqual(self.peer().addresses("orders"), {"a": {1: B}})
        self.register(address=B)
        self.assertEqual(self.peer().addresses("orders"), {"a": {0: B}})

    def test_two_brokers_with_one_name_are_reported(self):
        self.register(address=A)
        with capturedLogs() as events:
            self.register(address=B)
        [warning] = [formatEvent(event) for event in events if event["log_level"] is LogLevel.warn]
        self.assertIn(f"from '{A}' to '{B}'", warning)

    def test_deposed_master_cannot_come_back(self):
        self.register(address=B, data_version=DataVersion(state_version=2))
        self.assert_refused(self.register(address=A, data_version=DataVersion(state_version=1)), "has taken over")
        self.assertEqual(self.peer().addresses("orders"), {"a": {0: B}})

    def test_loopback_address_is_accepted_from_this_host_only(self):
        far = self.peer(remote_address=Address("tcp", "192.0.2.10", 40000))
        self.assert_refused(self.register(address="127.0.0.1:10911", peer=far), "--advertise")
        self.assertEqual(self.topic_list(), [])
        self.assertEqual(self.register(address="127.0.0.1:10911").code, Response.SUCCESS)

    def test_bad_registrations_change_nothing(self):
        for fields, words in [
            ({"address": "0.0.0.0:10911"}, "wildcard"),
            ({"address": "somewhere"}, "HOST:PORT"),
            ({"bodyCrc32": 1}, "bodyCrc32"),
            ({"brokerId": "first"}, "brokerId"),
            ({"compressed": "true"}, "compressedRegister=false"),
            ({"name": "n" * 513}, "512 characters"),
            ({"topics": {"t" * 513: 1}}, "512 characters"),
        ]:
            self.assert_refused(self.register(**fields), words)
        self.assert_refused(self.peer().ask(Request.REGISTER_BROKER, b"{"), "JSON")
        self.assertEqual(self.topic_list(Request.GET_SYSTEM_TOPIC_LIST_FROM_NS), [])

    def test_full_table_refuses_more_and_still_renews(self):
        self.patch(routes, "NODES_MAX", 1)
        self.patch(routes, "ROUTES_MAX", 2)
        self.register(topics={"orders": 4, "mail": 1})
        self.assert_refused(self.register("b", B), "limit of 1 brokers")
        self.assert_refused(self.register(topics={"more": 1}), "at most 2 routes")
        self.assertEqual(self.register().code, Response.SUCCESS)
        self.assertEqual(self.topic_list(), ["mail", "orders"])


class LocalBrokerTests(NameServerCase):
    def setUp(self):
        super().setUp()
        self.topics = Topics(orders=4)
        self.names.add_local_broker("main", "a", self.topics, lambda channel: f"{channel.local_address.host}:10911")

    def test_address_depends_on_who_asks(self):
        for host in ("127.0.0.1", "127.0.0.2"):
            peer = self.peer(local_address=Address("tcp", host, 9876))
            self.assertEqual(peer.addresses("orders"), {"a": {0: f"{host}:10911"}})
            self.assertIn(host.encode(), peer.ask(Request.GET_BROKER_CLUSTER_INFO).body)

    def test_topics_are_never_behind_and_never_expire(self):
        self.assertEqual(self.topic_list(), ["orders"])
        self.topics.become(mail=1)
        self.assertEqual(self.topic_list(), ["mail"])
        self.peer().ask(Request.DELETE_TOPIC_IN_NAMESRV, topic="mail")
        self.loop.advance(1000)
        self.assertEqual(self.topic_list(), ["mail"])

    def test_a_route_follows_a_change_without_listing_every_topic(self):
        self.topics.topic_configs = self.fail
        self.topics.become(mail=2)
        self.assertEqual((self.peer().queue_counts("orders"), self.peer().queue_counts("mail")), ({}, {"a": 2}))

    def test_others_join_it_under_other_names(self):
        self.assert_refused(self.register("a", B), "--name")
        self.register("b", B, {"orders": 2})
        self.assertEqual(self.peer().queue_counts("orders"), {"a": 4, "b": 2})


class KVConfigTests(NameServerCase):
    def put(self, key="orders", value="a:4"):
        return self.peer().ask(Request.PUT_KV_CONFIG, namespace="ORDER_TOPIC_CONFIG", key=key, value=value)

    def test_put_get_list_and_delete(self):
        peer, place = self.peer(), {"namespace": "ORDER_TOPIC_CONFIG", "key": "orders"}
        self.put()
        self.assertEqual(peer.ask(Request.GET_KV_CONFIG, **place).fields, {"value": "a:4"})
        for response in (peer.ask(Request.GET_KVLIST_BY_NAMESPACE, **place), self.register()):
            self.assertEqual(json.loads(response.body), {"table": {"orders": "a:4"}})
        peer.ask(Request.DELETE_KV_CONFIG, **place)
        for code in (Request.GET_KV_CONFIG, Request.GET_KVLIST_BY_NAMESPACE):
            self.assert_refused(peer.ask(code, **place), "has no item", Response.QUERY_NOT_FOUND)

    def test_bounds(self):
        self.patch(kv_config, "ITEMS_MAX", 1)
        self.assert_refused(self.put(value="x" * 2048), "2048 characters")
        self.put()
        self.assert_refused(self.put("mail"), "limit of 1")
        self.assertEqual(self.put(value="a:8").code, Response.SUCCESS)


class StoredKVConfigTests(CoreTestCase):
    def ask(self, code, **fields):
        names = NameServer(self.loop, self.broker.users, self.broker.store)
        return Peer(names, self.loop).ask(code, namespace="ORDER_TOPIC_CONFIG", **fields)

    def test_what_was_answered_survives_a_crash(self):
        for key in ("orders", "mail"):
            self.ask(Request.PUT_KV_CONFIG, key=key, value="a:4")
        self.ask(Request.DELETE_KV_CONFIG, key="mail")
        self.crash()
        self.assertEqual(json.loads(self.ask(Request.GET_KVLIST_BY_NAMESPACE).body), {"table": {"orders": "a:4"}})
