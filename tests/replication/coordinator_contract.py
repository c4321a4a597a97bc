"""What every `ICoordinator` must do. The one in memory runs these tests, and so does a real etcd."""

from zope.interface.verify import verifyObject

from qmesh.replication.interfaces import ICoordinator, KeyValue


class CoordinatorContract:
    """Needs `coordinator`, whose Deferreds fire at once, and `wait(seconds)`."""

    def call(self, method, *args):
        return self.successResultOf(getattr(self.coordinator, method)(*args))

    def put(self, key, value, lease=0):
        return self.call("transact", {}, {key: KeyValue(value, lease=lease)})

    def values(self):
        return {key: each.value for key, each in self.call("range").items()}

    def test_it_provides_the_interface(self):
        verifyObject(ICoordinator, self.coordinator)

    def test_keys_are_put_replaced_and_deleted(self):
        self.assertEqual(self.values(), {})
        self.put("members/é", b"\xff\0")
        self.put("state", b"old")
        self.put("state", b"")
        self.assertEqual(self.values(), {"members/é": b"\xff\0", "state": b""})
        self.call("transact", {}, {"state": None})
        self.assertEqual(list(self.values()), ["members/é"])

    def test_revision_0_expects_an_absent_key(self):
        self.assertTrue(self.call("transact", {"leader": 0}, {"leader": KeyValue(b"a")}))
        self.assertFalse(self.call("transact", {"leader": 0}, {"leader": KeyValue(b"b")}))
        self.assertEqual(self.values(), {"leader": b"a"})

    def test_one_stale_revision_stops_every_change(self):
        self.put("state", b"same")
        stale = self.call("range")["state"].revision
        self.put("state", b"same")
        changes = {"leader": KeyValue(b"a"), "state": KeyValue(b"new")}
        self.assertFalse(self.call("transact", {"leader": 0, "state": stale}, changes))
        self.assertEqual(self.values(), {"state": b"same"})
        self.assertTrue(self.call("transact", {"leader": 0, "state": self.call("range")["state"].revision}, changes))
        self.assertEqual(self.values(), {"leader": b"a", "state": b"new"})

    def test_revoking_a_lease_deletes_only_its_keys(self):
        mine, other = self.call("grant", 60), self.call("grant", 60)
        self.put("a", b"", mine)
        self.put("b", b"", mine)
        self.put("b", b"", other)
        self.call("revoke", mine)
        self.assertEqual({key: each.lease for key, each in self.call("range").items()}, {"b": other})

    def test_an_ended_lease_is_good_for_nothing(self):
        lease = self.call("grant", 60)
        self.call("revoke", lease)
        self.call("revoke", lease)
        self.assertFalse(self.call("renew", lease))
        self.assertFalse(self.call("transact", {}, {"state": KeyValue(b""), "leader": KeyValue(b"", lease=lease)}))
        self.assertEqual(self.values(), {})

    def test_only_a_lease_that_is_renewed_lasts(self):
        renewed, forgotten = self.call("grant", 2), self.call("grant", 2)
        self.put("renewed", b"", renewed)
        self.put("forgotten", b"", forgotten)
        for _ in range(8):
            self.wait(0.5)
            self.assertTrue(self.call("renew", renewed))
        self.assertEqual(list(self.values()), ["renewed"])
        self.assertFalse(self.call("renew", forgotten))
