"""The base class for trial tests."""

import concurrent.futures
import functools
import tempfile
from pathlib import Path
from typing import Any

from twisted.trial import unittest


class TestCase(unittest.TestCase):
    """A trial test case that rejects a returned future, since trial would pass it even when it fails."""

    def run(self, result: Any = None) -> None:
        method = getattr(self, self._testMethodName)

        @functools.wraps(method)
        def checked() -> Any:
            result = method()
            if isinstance(result, concurrent.futures.Future):
                self.fail("the test returned a future, which trial ignores: await it, or return its as_deferred()")
            return result

        setattr(self, self._testMethodName, checked)
        super().run(result)  # type: ignore[no-untyped-call]

    def make_folder(self) -> Path:
        """An empty folder that is removed after the test."""
        folder = tempfile.TemporaryDirectory(prefix="qmesh-test-")
        self.addCleanup(folder.cleanup)
        return Path(folder.name)
