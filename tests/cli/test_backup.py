import io
import os
import tarfile
from unittest import mock

from qmesh.cli.api import Api
from tests.cli.harness import CliTestCase
from tests.support.platforms import IS_WINDOWS

SEGMENT = f"log/{0:020}.log"


def answer_with(*names):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as archive:
        for name in names:
            (member := tarfile.TarInfo(name)).size = 1024
            archive.addfile(member, io.BytesIO(b"x" * 1024))
    return b"HTTP/1.0 200 OK\r\nContent-Length: %d\r\n\r\n" % content.tell(), content.getvalue()


class BackupTests(CliTestCase):
    def setUp(self):
        super().setUp()
        self.parent = self.make_folder()
        self.copy = self.parent / "copy"

    def test_a_backup_is_a_private_data_folder(self):
        self.start(data=str(self.make_folder()), segment_bytes="64KiB")
        self.qmesh("queue create jobs")
        bodies = [os.urandom(40_000) for _ in range(6)]
        for body in bodies:
            self.qmesh("send queue jobs", input=body)
        self.qmesh("backup", self.copy)
        self.assertEqual(list(self.parent.iterdir()), [self.copy])
        self.assertGreater(len(list(self.copy.glob("log/*"))), 1)
        if not IS_WINDOWS:
            self.assertEqual({each.stat().st_mode & 0o077 for each in self.parent.rglob("*")}, {0})
        self.assertIn("sound and holds 6 messages", self.qmesh("verify", self.copy).stdout)
        self.start(data=str(self.copy))
        channel = self.channel()
        self.assertEqual([channel.basic_get("jobs")[2] for _ in bodies], bodies)

    def test_it_replaces_only_an_empty_folder(self):
        self.start()
        self.copy.mkdir()
        self.qmesh("backup", self.copy)
        self.fails(2, "is in use", "backup", self.copy)
        self.fails(1, "cannot write", "backup", self.copy / SEGMENT / "below")

    def test_a_backup_that_is_cut_off_leaves_nothing(self):
        head, archive = answer_with(SEGMENT, SEGMENT)
        for length in (0, 100, 1000, 1536, 3072, len(archive) - 1):
            self.fails(3, "cut off", "backup", self.copy, "--url", self.stub(head + archive[:length])[0])
            self.assertEqual(list(self.parent.iterdir()), [])

    def test_an_interrupted_backup_leaves_nothing_and_never_looked_whole(self):
        self.start()
        read, seen = Api.read, []

        def read_until_the_end(api, response, count):
            seen.extend(each.name for each in self.parent.rglob("*"))
            if not (data := read(api, response, count)):
                raise KeyboardInterrupt
            return data

        with mock.patch.object(Api, "read", read_until_the_end):
            self.qmesh("backup", self.copy, status=130)
        self.assertIn(f"{0:020}.log", seen)
        self.assertEqual(({"log", "copy"} & set(seen), list(self.parent.iterdir())), (set(), []))

    def test_only_a_log_is_unpacked(self):
        for names in ([SEGMENT, "log/../../../escaped"], []):
            url, _ = self.stub(b"".join(answer_with(*names)))
            self.fails(1, "not a broker's backup", "backup", self.copy, "--url", url)
            self.assertEqual(list(self.parent.iterdir()), [])
