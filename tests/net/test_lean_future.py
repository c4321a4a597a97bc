import asyncio
import concurrent.futures
import threading

from qmesh.net.lean_future import LeanFuture
from qmesh.testing import TestCase
from tests.client.rocketmq.contract import CapturedLog
from tests.support.processes import PATIENCE


class LeanFutureTests(TestCase):
    def test_it_acts_alike_whether_or_not_somebody_has_waited(self):
        for has_waited in (False, True):
            good, bad, calls, error = LeanFuture(), LeanFuture(), [], KeyError()
            for future in (good, bad):
                future.add_done_callback(calls.append)
                if has_waited:
                    self.assertRaises(TimeoutError, future.result, 0)
                    self.assertFalse(future.cancel())
            good.set_result(7)
            bad.set_exception(error)
            good.add_done_callback(calls.append)
            self.assertEqual((good.result(), good.exception(), bad.exception()), (7, None, error))
            self.assertRaises(KeyError, bad.result)
            self.assertEqual(calls, [good, bad, good])
            self.assertEqual(concurrent.futures.wait([good, bad], 0).done, {good, bad})
            self.assertRaises(concurrent.futures.InvalidStateError, good.set_result, 8)
            self.assertRaises(AttributeError, getattr, good, "no_such_thing")

    def test_waiters_of_every_kind_race_with_completion(self):
        async def gather(futures):
            return await asyncio.gather(*futures)

        for wait in [
            lambda futures: [future.result(PATIENCE) for future in futures],
            lambda futures: sorted(future.result() for future in concurrent.futures.as_completed(futures, PATIENCE)),
            lambda futures: asyncio.run(gather(futures)),
        ]:
            futures = [LeanFuture() for _ in range(2000)]
            completer = threading.Thread(target=list, args=[map(LeanFuture.set_result, futures, range(2000))])
            completer.start()
            self.assertEqual(wait(futures), list(range(2000)))
            completer.join()

    def test_a_failing_callback_does_not_stop_the_next(self):
        log, future, calls = CapturedLog(self), LeanFuture(), []
        future.add_done_callback(lambda _: 1 / 0)
        future.add_done_callback(calls.append)
        future.set_result(None)
        self.assertEqual((calls, log.has("ZeroDivisionError")), ([future], True))
