from datetime import timedelta
from pathlib import Path

import attrs
from twisted.logger import capturedLogs, formatEvent

from qmesh.broker import BrokerSettings
from qmesh.plugin import Role
from qmesh.service import BrokerOptions, OptionError
from qmesh.service.options import SETTINGS
from qmesh.service.sources import server_options
from qmesh.testing import TestCase


class ValueTests(TestCase):
    def assert_reads(self, setting, expected, *spellings):
        for spelling in spellings:
            self.assertEqual(getattr(BrokerOptions(**{"rocketmq": 0, setting: spelling}), setting), expected, spelling)

    def assert_refuses(self, setting, cure, *spellings):
        for spelling in spellings:
            error = self.assertRaises(OptionError, BrokerOptions, **{setting: spelling})
            self.assertRegex(str(error), f"^{setting}: .*{cure}")

    def test_sizes(self):
        self.assert_reads("cache_bytes", 64 * 2**20, "64MiB", "64 MiB", " 64mib ", "64Mi", "64M", "67108864", 2**26)
        self.assert_reads("cache_bytes", 1_500_000_000, "1.5GB", "1500 mb", "1.5\N{NO-BREAK SPACE}GB")
        self.assert_refuses("cache_bytes", "like 64MB", "", "MB", "-1", -1, "1,5GB", "64 MBs", True, None, "9" * 400)

    def test_durations(self):
        self.assert_reads("retention", timedelta(seconds=90), "90s", "1.5m", "90000 ms", timedelta(seconds=90))
        self.assert_reads("retention", timedelta(days=7), "7d", "168 Hours")
        self.assert_refuses("retention", "with a unit", "72", 72, "-1s", "soon", timedelta(seconds=-1))

    def test_switches(self):
        self.assert_reads("allow_anonymous", True, True, "true", "Yes", "on", "1", 1)
        self.assert_reads("allow_anonymous", False, False, "FALSE", "no", "off", "0")
        self.assert_refuses("allow_anonymous", "true or false", "maybe", "", 2)

    def test_counts(self):
        self.assert_reads("workers", 2, 2, "2")
        self.assert_refuses("workers", "1 or more", 0, "-1", "1.5", True, "two")

    def test_listeners(self):
        self.assert_reads("amqp", ("0",), 0, "0", [0])
        self.assert_reads("amqp", (), "off", "OFF", False, None, [])
        self.assert_reads("amqp", ("5672", "[::1]:1"), "5672, [::1]:1", [5672, "[::1]:1"])
        self.assert_refuses("amqp", "HOST:PORT", "localhost", -1, True, "off,5672", "", [""])
        self.assert_refuses("amqp", "65535", 70000)

    def test_name_servers(self):
        self.assert_reads("register", ("a:1", "b:2"), "a:1,b:2", "a:1;b:2", ["a:1", "b:2"])
        self.assert_refuses("register", "HOST:PORT", "localhost", 9876, "a:0")

    def test_folders(self):
        self.assert_reads("data", "memory", "memory", "Memory", ":memory:")
        self.assert_reads("data", str(Path.cwd() / "memory"), Path("memory"))
        self.assert_reads("data", str(Path.home() / "queues"), "~/queues")
        self.assert_refuses("data", "give a path", "", 5, "a\0b")

    def test_names(self):
        self.assert_refuses("name", "letters, digits", "", "two words", "../up", "x" * 65)

    def test_versions(self):
        self.assert_reads("exclude", ("0-8", "0-9"), "0-8,0.9")
        self.assert_reads("exclude", ("1.0", "0-10"), "1-0,0.10")
        self.assert_refuses("exclude", "0-9-1", "0-7")

    def test_a_table_is_not_a_list(self):
        self.assert_refuses("virtual_hosts", "not a list", {"staging": {}})

    def test_ranges(self):
        self.assert_reads("message_bytes_max", 2**30, "1GiB")
        self.assert_refuses("message_bytes_max", "1 to 1GiB", 0, "8GB")
        self.assert_refuses("segment_bytes", "64KiB to 1GiB", 32, "5GB")
        self.assert_refuses("workers", "1 to 256", 5672)

    def test_settings_that_contradict_each_other(self):
        self.assert_refuses("register", "set rocketmq", "localhost:9876")
        self.assertRaises(OptionError, BrokerOptions, amqp=0, exclude="0-8,0-9,0-9-1,0-10,1.0@0")
        self.assertRaises(OptionError, BrokerOptions, amqp=0, exclude="0-8@5673")

    def test_every_default_reads_back_as_it_is_shown(self):
        for name, setting in SETTINGS.items():
            if setting.shown_default and not setting.server_default:
                self.assertEqual(setting.parse(setting.shown_default, name), setting.default)

    def test_evolving_keeps_the_other_values(self):
        options = BrokerOptions(amqp=0, retention="1s", advertise="host", delay_levels="1s 2m")
        self.assertEqual(attrs.evolve(options), options)

    def test_the_core_gets_its_settings(self):
        self.assertEqual(BrokerOptions().core_settings(), BrokerSettings())
        self.assertEqual(
            BrokerOptions(retention="2s", queues_max="7").core_settings(),
            BrokerSettings(retention_ms=2000, queues_max=7),
        )


class SourceTests(TestCase):
    def file(self, content):
        path = self.make_folder() / "qmesh.toml"
        path.write_bytes(content)
        return str(path)

    def read(self, content):
        return server_options(Role.ALL_IN_ONE, {}, {}, self.file(content))

    def refusal(self, content):
        return str(self.assertRaises(OptionError, self.read, content))

    def test_a_server_opens_the_listeners_of_its_role(self):
        listeners = {
            role: (options.amqp, options.rocketmq, options.nameserver)
            for role in Role
            for options in [server_options(role, {}, {}, None)]
        }
        self.assertEqual(
            listeners,
            {
                Role.ALL_IN_ONE: (("5672",), ("10911",), ("9876",)),
                Role.BROKER: (("5672",), ("10911",), ()),
                Role.NAME_SERVER: ((), (), ("9876",)),
            },
        )

    def test_flags_win_over_variables_and_variables_over_the_file(self):
        environment = {
            "QMESH_CONFIG": self.file(b"queues_max = 1\ntopics_max = 1\nworkers = 1"),
            "QMESH_TOPICS_MAX": "2",
            "QMESH_WORKERS": "2",
            "QMESH_QUEUES_MAX": "",
        }
        options = server_options(Role.BROKER, {"workers": "3"}, environment, None)
        self.assertEqual((options.queues_max, options.topics_max, options.workers), (1, 2, 3))

    def test_one_file_serves_every_role(self):
        config = self.file(b'amqp = 1\nnameserver = 2\nregister = "localhost:2"')
        self.assertEqual(server_options(Role.NAME_SERVER, {}, {}, config), BrokerOptions(nameserver=2))
        self.assertEqual(server_options(Role.BROKER, {}, {}, config).nameserver, ())

    def test_a_file_as_windows_saves_it_reads_like_a_clean_one(self):
        clean = 'data = "/srv/kö"\n# a comment\ncache_bytes = "1MB"\n'
        saved = clean.replace("\n", "\r\n").encode("utf-8-sig")
        self.assertEqual(self.read(saved), self.read(clean.encode()))
        self.assertEqual(self.read(saved).data, "/srv/kö")

    def test_keys_may_be_written_like_flags(self):
        self.assertTrue(self.read(b"allow-anonymous = true").allow_anonymous)
        self.assertIn("set twice", self.refusal(b"allow-anonymous = true\nallow_anonymous = false"))

    def test_an_unknown_key_suggests_the_nearest(self):
        self.assertRegex(self.refusal(b"ampq = 1"), "qmesh.toml: there is no setting 'ampq': did you mean amqp")
        self.assertIn("the settings are data, amqp", self.refusal(b"zzz = 1"))

    def test_a_bad_value_names_its_source(self):
        self.assertIn("qmesh.toml: workers: 'many'", self.refusal(b'workers = "many"'))
        error = self.assertRaises(OptionError, server_options, Role.BROKER, {}, {"QMESH_WORKERS": "many"}, None)
        self.assertIn("QMESH_WORKERS: 'many'", str(error))

    def test_files_that_are_not_configuration(self):
        self.assertRegex(self.refusal(b"\ncache_bytes = 64MB"), "not TOML.*line 2")
        self.assertIn("not UTF-8", self.refusal("workers = 1".encode("utf-16")))
        self.assertIn("over 1 MiB", self.refusal(b"#" * (2**20 + 1)))
        missing = str(self.make_folder() / "missing.toml")
        self.assertIn("cannot read", str(self.assertRaises(OptionError, server_options, Role.BROKER, {}, {}, missing)))

    def test_only_a_variable_that_looks_misspelt_is_mentioned(self):
        environment = {"QMESH_WORKER": "2", "QMESH_SERVICE_HOST": "x", "QMESH_PORT": "tcp://x:1"}
        with capturedLogs() as events:
            self.assertEqual(server_options(Role.BROKER, {}, environment, None).workers, 1)
        self.assertEqual(list(map(formatEvent, events)), ["QMESH_WORKER is not a setting: did you mean QMESH_WORKERS?"])
