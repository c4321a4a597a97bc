from pathlib import Path

from tests.cli.harness import CliTestCase


class LimitTests(CliTestCase):
    def limits(self, *where):
        return {user["name"]: user["limits"] for user in self.json("user list", *where)}

    def test_a_users_limits_are_set_taken_away_and_carried_by_definitions(self):
        self.start()
        self.qmesh("user add ann --no-password")
        self.qmesh("user limit ann --max-connections 3 --max-queues 5 --max-stored-bytes 2GB")
        self.qmesh("user limit ann --max-queues -1")
        expected = {"ann": {"max-connections": 3, "max-stored-bytes": 2 * 10**9}}
        self.assertEqual(self.limits(), expected)
        self.fails(2, "Give a limit", "user limit ann")
        file = Path(self.make_folder()) / "definitions.json"
        file.write_text(self.qmesh("definitions export").stdout)
        self.start(data=(data := self.make_folder()), definitions=file)
        self.assertEqual(self.limits(), expected)
        self.broker.stop()
        self.qmesh("user limit ann --max-stored-bytes -1 --max-channels 9 --data", data)
        self.assertEqual(self.limits("--data", data), {"ann": {"max-connections": 3, "max-channels": 9}})
