"""The integration tests that py-amqp and kombu ship in their source packages, unchanged.

Left out are those that need TLS, and those that dial anything but the broker: a public host, or a port where they
expect nobody. The releases are pinned because that list was made by reading them.
"""

import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.support.processes import LOOPBACK, run

SUITES = {
    "amqp": ("5.4.2", "test_rmq.py", "not tls", 12),
    "kombu": ("5.7.0", "test_py_amqp.py", "not (test_failed_ or Failover or AutoRetry)", 27),
}
GUARD = Path(__file__).with_name("drivers") / "only_the_broker.py"


@pytest.mark.parametrize("project", SUITES)
def test_upstream_suite_passes(project, broker, tmp_path):
    version, module, selection, test_count = SUITES[project]
    download = ["download", "--no-deps", "--no-binary", project, "--dest", tmp_path, f"{project}=={version}"]
    run(sys.executable, "-m", "pip", *download)
    shutil.unpack_archive(tmp_path / f"{project}-{version}.tar.gz", tmp_path)
    source = tmp_path / f"{project}-{version}"
    shutil.copy(GUARD, source / "conftest.py")

    report = tmp_path / "report.xml"
    run(
        *[sys.executable, "-m", "pytest", f"t/integration/{module}", "-k", selection, f"--junit-xml={report}"],
        *["-o", "python_classes=test_*", "--disable-warnings", "--tb=short"],
        cwd=source,
        env={
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "RABBITMQ_HOST": LOOPBACK,
            "RABBITMQ_5672_TCP": str(broker.amqp_port),
        },
    )
    totals = ElementTree.parse(report).find("testsuite")
    assert (int(totals.get("tests")), int(totals.get("skipped"))) == (test_count, 0)
