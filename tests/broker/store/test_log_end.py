"""The recorded end of the log: damage that reaches it, and folders that are restored, copied or deleted."""

import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

from qmesh.broker import BlockedError, BrokerSettings, FileDisk, TopicSettings
from qmesh.broker.repair import repair, verify
from qmesh.broker.store import DamageError, Store, StoreError, Workers
from qmesh.broker.store.segments import read_header, segment_names
from tests.broker.harness import body_of, message, numbered
from tests.broker.store.support import StoreTestCase, backup_of


class DamagedEndTests(StoreTestCase):
    def setUp(self):
        super().setUp()
        self.declare()
        self.restart()
        self.publish_singly(numbered(20, size=100))

    def assert_reported(self, what):
        self.assertRegex(str(self.assertRaises(DamageError, self.start)), what)
        self.assertTrue(verify(self.disk).damage)
        self.assertTrue(repair(self.disk).losses)
        self.assertEqual(verify(self.disk).lines(), [])
        self.start()
        bodies = self.drain()
        self.assertEqual(bodies, numbered(len(bodies), size=100))
        return len(bodies)

    def test_a_zeroed_tail(self):
        self.stop()
        name = self.segments()[-1]
        self.overwrite(name, len(self.disk.contents()[name]) - 1000, bytes(1000))
        self.assertIn(self.assert_reported(f"{name} is damaged at byte .* were synced"), range(14, 17))

    def test_a_file_cut_between_records_a_second_before_a_power_cut(self):
        self.advance(1)
        self.cut_power()
        name, place = self.find(b"17 ")
        self.disk.plant(name, self.disk.contents()[name][:place])
        self.assertEqual(self.assert_reported(f"{name} is damaged at byte {place}"), 17)

    def test_a_missing_last_segment(self):
        self.cut_power()
        self.disk.delete(name := self.segments()[-1])
        self.assertEqual(self.assert_reported(f"{name} .* is missing"), 0)

    def test_no_segment_at_all(self):
        self.stop()
        for name in self.segments():
            self.disk.delete(name)
        self.assertRaises(DamageError, self.start)


class PreallocationTests(StoreTestCase):
    settings = BrokerSettings(segment_bytes=1 << 20)

    def test_small_writes_leave_the_size_alone_and_the_zeros_are_no_torn_write(self):
        self.declare()
        size = self.log_bytes()
        self.publish_singly(bodies := numbered(20))
        self.assertEqual(self.log_bytes(), size)
        self.cut_power()
        report = verify(self.disk)
        self.assertEqual((report.lines(), report.torn_bytes), ([], 0))
        self.start()
        self.assertEqual((self.drain(), self.disk.names("aside")), (bodies, []))
        self.stop()
        self.assertLess(self.log_bytes(), size)


class RestoreTests(StoreTestCase):
    def setUp(self):
        super().setUp()
        self.send(b"kept")

    def send(self, body, topic="t"):
        """Returns its offset and position."""
        sent = message(body)
        offset = self.broker.topics.declare(topic, TopicSettings(partition_count=1)).publish(0, sent)
        self.advance(1)
        return offset, sent.position

    def restore(self, disk):
        self.stop()
        self.disk = backup_of(disk)
        self.start()

    def read(self):
        entries = self.result_of(self.broker.topics.get("t").partitions[0].read, 0, 10, 10**6)
        return [body_of(each) for _, each in entries]

    def test_a_backup_uses_no_offset_or_position_again_however_often_it_is_restored(self):
        backup, sent, ids = backup_of(self.disk), [], set()
        for _ in range(3):
            sent += [self.send(b"lost", topic) for topic in ("t", "t", "newer_than_the_backup")]
            ids.add(self.broker.store.id)
            self.restore(backup)
        self.assertEqual((len({position for _, position in sent}), len(ids)), (9, 3))
        self.assertTrue(sent[1][0] < sent[3][0] < sent[4][0] < sent[6][0] and sent[2][0] < sent[5][0] < sent[8][0])
        self.assertIn("is a backup or a copy", self.logged)

    def test_the_gap_is_made_once_and_is_no_damage(self):
        self.restore(self.disk)
        (first, _), store_id = self.send(b"new"), self.broker.store.id
        self.cut_power()
        self.assertEqual(verify(self.disk).lines(), [])
        self.start()
        self.assertEqual((self.send(b"newer")[0], self.broker.store.id), (first + 1, store_id))
        self.assertEqual(self.read(), [b"kept", b"new", b"newer"])

    def test_a_clock_that_is_behind_the_offsets(self):
        self.restore(self.disk)
        backup, (lost, _) = backup_of(self.disk), self.send(b"lost")
        self.wall_offset = 0
        self.restore(backup)
        self.assertGreater(self.send(b"new")[0], lost)

    def test_a_repair_that_loses_the_end_uses_no_offset_again(self):
        lost, _ = self.send(b"lost")
        self.stop()
        name, place = self.find(b"lost")
        self.disk.plant(name, self.disk.contents()[name][:place])
        repair(self.disk)
        self.start()
        self.assertGreater(self.send(b"new")[0], lost)
        self.assertEqual(self.read(), [b"kept", b"new"])


class FolderTests(StoreTestCase):
    send = RestoreTests.send

    def make_disk(self):
        self.root = Path(self.enterContext(tempfile.TemporaryDirectory()))
        return self.disk_at("data")

    def disk_at(self, name):
        disk = FileDisk(self.root / name)
        disk.blocks = False  # so that the test's loop does the work
        return disk

    def test_a_copy_is_told_from_the_folder_that_the_broker_left(self):
        self.send(b"a")
        self.stop()
        shutil.copytree(self.root / "data", self.root / "copy")
        (self.root / "data").rename(self.root / "moved")
        self.disk = self.disk_at("moved")
        self.start()
        self.assertEqual(self.send(b"lost")[0], 1)
        self.stop()
        for name in segment_names(self.disk)[1:]:
            self.disk.delete(name)
        shutil.copytree(self.root / "copy", self.root / "moved", dirs_exist_ok=True)  # which keeps the inodes
        self.start()
        self.assertGreater(self.send(b"new")[0], 1)
        self.stop()

    def test_a_deleted_folder_stops_the_broker_within_a_second(self):
        failures = []
        self.broker.on_failure = failures.append
        self.declare()
        shutil.rmtree(self.root / "data")
        self.advance(1)
        self.assertIn("is gone: put the data folder back", str(self.assertRaises(BlockedError, self.publish, b"a")))
        self.assertEqual(len(failures), 1)
        self.stop()

    def test_so_does_one_that_is_replaced_by_a_copy(self):
        self.declare()
        shutil.copytree((self.root / "data").rename(self.root / "before"), self.root / "data")
        self.advance(1)
        self.assertIn("was replaced", str(self.assertRaises(BlockedError, self.publish, b"a")))
        self.stop()


class EpochTests(StoreTestCase):
    def test_an_epoch_is_kept_and_never_goes_back(self):
        self.stop()
        workers = Workers(*[self.loop] * 4)
        Store(self.disk, workers, 20_000, 0, replicas=SimpleNamespace(epoch=7)).abandon()
        error = self.assertRaises(StoreError, Store, self.disk, workers, 20_000, 0, replicas=SimpleNamespace(epoch=6))
        self.assertIn("epoch 7", str(error))
        self.start()
        self.declare()
        self.publish_singly(numbered(30, size=1000))
        last = read_header(self.disk, self.segments()[-1])
        self.assertEqual((last.epoch, last.store_id), (7, self.broker.store.id))
