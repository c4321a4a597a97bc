import re
import sys
from pathlib import Path

from qmesh.testing import TestCase
from tests.support.processes import run

MANUAL = (Path(__file__).parents[2] / "docs" / "amqp-client.md").read_text(encoding="utf-8")


class ManualTests(TestCase):
    def test_each_example_prints_what_it_shows(self):
        examples = re.findall(r"```python\n([^`]*)```\n\n```text\n([^`]*)```", MANUAL)
        self.assertEqual(len(examples), MANUAL.count("```python"))
        for source, output in examples:
            self.assertEqual(run(sys.executable, "-c", source, cwd=self.make_folder()), output, source)
