from twisted.trial.reporter import TestResult

from qmesh.net import ChannelFuture
from qmesh.testing import TestCase


class BaseTestCaseTests(TestCase):
    def test_a_returned_future_fails_the_test(self):
        class Careless(TestCase):
            def test_it(self):
                return ChannelFuture()

        result = TestResult()
        Careless("test_it").run(result)
        ((_, failure),) = result.failures
        self.assertIn("returned a future", failure.getErrorMessage())
