"""docs/configuration.md says what the code does."""

import re
import tomllib
from pathlib import Path

from qmesh.service import BrokerOptions
from qmesh.service.options import SETTINGS
from qmesh.testing import TestCase

MANUAL = (Path(__file__).parents[2] / "docs" / "configuration.md").read_text(encoding="utf-8")


def settings_table():
    rows = ["| Setting | Value | Default | Meaning |", "|---|---|---|---|"]
    for name, setting in SETTINGS.items():
        default = f"`{setting.shown_default}`" if setting.shown_default else ""
        rows.append(f"| `{name}` | `{setting.kind}{'…' if setting.is_list else ''}` | {default} | {setting.help} |")
    return "\n".join(rows)


def examples(language):
    found = re.findall(rf"```{language}\n(.*?)```", MANUAL, re.DOTALL)
    assert found
    return found


class ManualTests(TestCase):
    def test_the_table_lists_every_setting(self):
        self.assertTrue(f"\n\n{settings_table()}\n\n" in MANUAL, f"the table should read:\n{settings_table()}")

    def test_the_example_file_is_valid(self):
        [example] = examples("toml")
        self.assertEqual(BrokerOptions(**tomllib.loads(example)).disk_reserve_bytes, 2_000_000_000)

    def test_the_python_examples_run(self):
        for example in examples("python"):
            exec(example, {"print": lambda *_: None})
