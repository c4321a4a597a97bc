import contextlib
import sys

from twisted.python.usage import UsageError

from qmesh.events import tap
from qmesh.testing import TestCase


class WorkerCommandTests(TestCase):
    def make_service(self, *arguments):
        options = tap.Options()
        options.parseOptions(arguments)
        return tap.makeService(options)

    def test_worker_that_cannot_run_says_why(self):
        folder = self.make_folder()
        (folder / "broken.py").write_text("import no_such_library")
        (folder / "shop.py").write_text("from qmesh.events import EventBus\nidle = spare = EventBus('vm://idle')")
        self.enterContext(contextlib.chdir(folder))
        self.patch(sys, "path", sys.path[:])
        self.addCleanup(sys.modules.pop, "shop", None)
        for arguments, kind, problem in [
            ("shop", UsageError, "name the bus as MODULE:BUS"),
            ("--grace=-1 shop:idle", UsageError, "from 0 up"),
            ("app.py:bus", SystemExit, "with no .py"),
            ("absent:bus", SystemExit, "no module 'absent'"),
            ("broken:bus", ModuleNotFoundError, "no_such_library"),
            ("shop:bus", SystemExit, "try shop:idle or shop:spare"),
            ("shop:idle", SystemExit, "has no handlers"),
        ]:
            self.assertIn(problem, str(self.assertRaises(kind, self.make_service, *arguments.split())))
