import re
import sys
from pathlib import Path

from qmesh.testing import TestCase
from tests.support.processes import run

ROOT = Path(__file__).parents[2]


class ManualTests(TestCase):
    def assert_each_example_prints_what_it_shows(self, name):
        page = (ROOT / name).read_text(encoding="utf-8")
        examples = re.findall(r"```python\n([^`]*)```\n\n```text\n([^`]*)```", page)
        self.assertEqual(len(examples), page.count("```python"))
        for source, output in examples:
            self.assertEqual(run(sys.executable, "-c", source, cwd=self.make_folder()), output, source)

    def test_the_readme(self):
        self.assert_each_example_prints_what_it_shows("README.md")

    def test_the_amqp_client(self):
        self.assert_each_example_prints_what_it_shows("docs/amqp-client.md")
