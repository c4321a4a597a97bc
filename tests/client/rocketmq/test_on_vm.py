from qmesh.net import hold_vm
from qmesh.testing import TestCase
from tests.client.rocketmq.contract import ClientContract


class VmTests(ClientContract, TestCase):
    url = "vm://client-contract"

    def setUp(self):
        lease = hold_vm(f"{self.url}?data=memory&transaction_check_after=1s&transaction_check_interval=1s")
        self.addCleanup(lease.release)
        super().setUp()

    def test_the_longest_group_name_has_retries_and_dead_letters(self):
        """Not in the contract, since Apache's broker can't store under the topic names that this needs."""
        self.group, seen = "g" * 255, []
        self.send(["x"])
        self.push(lambda message: seen.append(message.retries) or 1 / 0, max_retries=1, retry_delay=0)
        self.assertEqual((self.dead_letters(1)[0].body, seen), (b"x", [0, 1]))
