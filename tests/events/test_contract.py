from qmesh.testing import TestCase
from tests.events.contract import InProcessContract


class VmTests(InProcessContract, TestCase):
    url = "vm://events-contract?data=memory"
