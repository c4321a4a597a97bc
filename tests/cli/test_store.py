import os
import re
from unittest import mock

from click.testing import CliRunner

from qmesh.broker import Broker, FileDisk
from qmesh.broker.store import Workers
from qmesh.cli import main
from qmesh.net import EmbeddedEventLoop
from qmesh.testing import TestCase
from tests.broker.harness import CODEC, message
from tests.support.formats import with_codecs


class VerifyAndRepairTests(TestCase):
    def setUp(self):
        self.folder = self.make_folder()
        loop = EmbeddedEventLoop()
        broker = Broker(
            loop, FileDisk(self.folder), with_codecs(lambda _: CODEC), workers=Workers(loop, loop, loop, loop)
        )
        broker.virtual_host("/").declare_queue("[red]q", self)
        for body in (b"first", b"second", b"third"):
            broker.virtual_host("/").publish("", "[red]q", message(body))
        broker.close()
        loop.advance(0)
        (self.segment,) = (self.folder / "log").glob("*.log")

    def check(self, command, exit_code, pattern, folder=None):
        result = CliRunner().invoke(main, [command, str(folder or self.folder)], catch_exceptions=False)
        self.assertRegex(result.output, pattern)
        self.assertEqual(result.exit_code, exit_code)

    def damage(self, old):
        self.segment.write_bytes(self.segment.read_bytes().replace(old, old.swapcase()))

    def test_a_sound_store(self):
        for command in ("verify", "repair"):
            self.check(command, 0, r"\AThe store is sound and holds 3 messages.\n\Z")

    def test_a_terminal_is_shown_the_progress(self):
        with mock.patch("qmesh.cli.output.sys") as system, mock.patch.dict(os.environ, FORCE_COLOR="1", TERM="xterm"):
            system.stderr.isatty.return_value = True
            self.check("verify", 0, "(?s)Checking.*1/1.*sound and holds 3 messages")

    def test_a_torn_tail_is_no_damage(self):
        self.segment.write_bytes(self.segment.read_bytes() + b"torn")
        self.check("verify", 0, "will cut 4 bytes")

    def test_a_repair_with_a_loss(self):
        self.damage(b"second")
        self.check(
            "verify", 1, rf"(?s)Damaged: {re.escape(str(self.segment))}: \d+ bytes at byte \d+.*would keep 2 messages"
        )
        self.check("repair", 1, r"(?s)Lost: 1 of the messages in queue '\[red\]q'.*repaired and holds 2 messages")
        self.check("verify", 0, "holds 2 messages")

    def test_a_repair_with_no_loss(self):
        self.damage(b"QMESHLOG")
        self.check("repair", 0, "holds 3 messages. Nothing was lost")

    def test_a_folder_in_use_is_refused_with_the_pid(self):
        disk = FileDisk(self.folder)
        disk.lock()
        self.addCleanup(disk.unlock)
        self.check("repair", 2, f"in use by process {os.getpid()}")

    def test_another_folder_is_refused_and_left_empty(self):
        folder = self.make_folder()
        self.check("verify", 2, "has no log folder", folder)
        self.assertEqual(list(folder.iterdir()), [])
