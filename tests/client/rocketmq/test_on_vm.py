from qmesh.client import Message, Verdict
from qmesh.net import hold_vm
from qmesh.testing import TestCase
from tests.client.rocketmq.contract import ClientContract, bodies, poll
from tests.support.processes import wait_until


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

    def test_a_check_does_not_roll_back_a_transaction_whose_action_still_runs(self):
        """The user's check looks for what the action records at its end."""
        checked = []
        producer = self.producer(check_transaction=lambda half: checked.append(half.body) or Verdict.ROLLBACK)

        def outlast_a_check(_):
            producer.send_in_transaction(Message(self.topic, "later"), lambda _: Verdict.UNKNOWN)
            wait_until(lambda: b"later" in checked, "the check of a later transaction")
            return Verdict.COMMIT

        producer.send_in_transaction(Message(self.topic, "slow"), outlast_a_check)
        self.assertEqual(checked, [b"later"])
        self.assertEqual(bodies(poll(self.pull(), 1)), ["slow"])
