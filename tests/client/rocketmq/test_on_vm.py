from qmesh.net import hold_vm
from qmesh.testing import TestCase
from tests.client.rocketmq.contract import ClientContract


class VmTests(ClientContract, TestCase):
    url = "vm://client-contract"

    def setUp(self):
        lease = hold_vm(f"{self.url}?data=memory&transaction_check_after=1s&transaction_check_interval=1s")
        self.addCleanup(lease.release)
        super().setUp()
