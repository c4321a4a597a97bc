import sys

from qmesh.testing import TestCase
from tests.support.manual import assert_pass_under_pytest, examples, needs_celery
from tests.support.processes import run

UNDER_TWISTED = """
import pytest_twisted
from qmesh import Message, Producer

@pytest_twisted.ensureDeferred
async def test_it(qmesh_broker):
    async with Producer(qmesh_broker.rocketmq_url) as producer:
        await producer.send_async(Message("orders", "o-17", delay=60))
    qmesh_broker.advance(60)
    assert len(qmesh_broker.topic_messages("orders")) == 1
"""

MARKED = """
import pytest
from qmesh import amqp_connect

pytestmark = pytest.mark.qmesh(virtual_hosts=["far"], queues_max=1)

@pytest.mark.qmesh(virtual_hosts=["near"])
def test_the_nearest_marker_wins_and_the_others_count(qmesh_broker):
    with pytest.raises(Exception, match="no queue"):
        qmesh_broker.queue_messages("jobs", "near")
    with pytest.raises(Exception, match="vhost 'far' not found"):
        qmesh_broker.queue_messages("jobs", "far")
    with amqp_connect(qmesh_broker.vm_url) as connection:
        connection.declare_queue("first")
        with pytest.raises(Exception, match="limit"):
            connection.declare_queue("second")
"""

MISMARKED = """
import pytest

@pytest.mark.qmesh(retension="1h")
def test_misspelt(qmesh_broker): ...

@pytest.mark.qmesh("1h")
def test_positional(qmesh_broker): ...
"""

UNRELATED = """
import sys

def test_nothing_is_loaded():
    loaded = {name for name in sys.modules if name.partition(".")[0] in ("qmesh", "twisted")}
    assert loaded == {"qmesh", "qmesh.testing", "qmesh.testing.plugin", "qmesh.testing.shared"}

def test_the_broker_loads_from_its_own_bytecode(qmesh_broker):
    assert type(sys.modules["qmesh.broker"].__loader__).__name__ == "SourceFileLoader"
"""

FAILING = """
import pytest
from qmesh import amqp_connect

@pytest.mark.qmesh(definitions="queues.json")
def test_it(qmesh_broker):
    with amqp_connect(qmesh_broker.vm_url) as connection:
        connection.publish("", "jobs", b"resize")
    assert False
"""

SHARED = """
import os
import pytest
from qmesh import amqp_connect
from qmesh.testing import shared_broker

connection = amqp_connect(os.environ["BROKER_URL"])
connection.declare_queue("jobs")
connection.publish("", "jobs", b"at import")

@pytest.fixture(autouse=True)
def job():
    connection.publish("", "jobs", b"from a fixture")

def check(broker):
    assert os.environ["BROKER_URL"] == broker.amqp_url
    assert [each.body for each in broker.queue_messages("jobs")] == [b"from a fixture"]
    with pytest.raises(Exception, match="limit"):
        connection.declare_queue("second")

def test_first(qmesh_shared_broker):
    check(qmesh_shared_broker)
    qmesh_shared_broker.stall_disk()

def test_without_the_fixture():
    check(shared_broker(queues_max="1"))

def test_settings_come_too_late(qmesh_shared_broker):
    check(qmesh_shared_broker)
    with pytest.raises(Exception, match="retention: the shared broker has already started"):
        shared_broker(retention="1h")
"""


class PytestPluginTests(TestCase):
    def test_the_manual_passes_on_two_workers(self):
        sources = examples(lambda source: not needs_celery(source))
        assert_pass_under_pytest([*sources, MARKED], self.make_folder(), "-n", "2")

    def test_the_manuals_trial_example_passes_under_trial(self):
        folder = self.make_folder()
        (source,) = examples(lambda source: "BrokerTestCase" in source)
        (folder / "test_example.py").write_text(source, encoding="utf-8")
        self.assertIn("PASSED (successes=1)", run(sys.executable, "-m", "twisted.trial", "test_example", cwd=folder))

    def test_pytest_twisted(self):
        assert_pass_under_pytest([UNDER_TWISTED], self.make_folder())

    def test_the_broker_is_imported_only_when_asked_for_and_not_rewritten(self):
        assert_pass_under_pytest([UNRELATED], self.make_folder(), "-p", "no:twisted")

    def test_a_wrong_marker_is_explained_without_a_traceback(self):
        output = str(self.assertRaises(AssertionError, assert_pass_under_pytest, [MISMARKED], self.make_folder()))
        self.assertIn("there is no setting 'retension': did you mean retention?", output)
        self.assertIn("takes only keywords", output)
        self.assertNotIn("testing/plugin.py", output)

    def test_a_module_level_client_lives_through_the_run_with_a_broker_for_each_worker(self):
        folder = self.make_folder()
        (folder / "pytest.ini").write_text("[pytest]\nqmesh_env = BROKER_URL={amqp_url}\nqmesh_settings = queues_max=1")
        assert_pass_under_pytest([SHARED], folder, "-n", "2")

    def test_a_failed_test_shows_its_broker(self):
        folder = self.make_folder()
        (folder / "pytest.ini").write_text("[pytest]")
        (folder / "queues.json").write_text('{"queues": [{"name": "jobs", "vhost": "/", "durable": true}]}')
        (folder / "tests").mkdir()
        output = str(self.assertRaises(AssertionError, assert_pass_under_pytest, [FAILING], folder / "tests"))
        self.assertRegex(output, "Contents of qmesh_broker -+\nqueue 'jobs' in vhost '/': 1 ready.*\n +b'resize'")

    def test_a_wrong_configuration_is_explained(self):
        for line, cause in {
            "qmesh_env = URL={amqp}": "names no address of the broker: use one of {amqp_url}",
            "qmesh_settings = strict": "qmesh_settings: write NAME=VALUE, not 'strict'",
        }.items():
            folder = self.make_folder()
            (folder / "pytest.ini").write_text(f"[pytest]\n{line}")
            self.assertIn(cause, str(self.assertRaises(AssertionError, assert_pass_under_pytest, [], folder)))
