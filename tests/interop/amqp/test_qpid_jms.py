"""Apache Qpid's JMS client, on each version of AMQP that it shares with qmesh."""

from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.support.maven import compile_driver, java_command, resolve
from tests.support.processes import run


@pytest.fixture(scope="module")
def classpath():
    client = resolve(
        "org.apache.qpid:qpid-client:6.4.0",
        "org.apache.geronimo.specs:geronimo-jms_1.1_spec:1.1.1",
        "org.slf4j:slf4j-nop:1.7.36",
    )
    return compile_driver(client, Path(__file__).with_name("drivers") / "QpidJms.java")


@pytest.mark.parametrize("version", ["0-8", "0-9", "0-91"])
def test_jms(version, classpath, qmesh):
    port = urlsplit(qmesh.amqp_url).port
    output = run(*java_command(classpath, "QpidJms", port, f"jms{version}", properties={"qpid.amqp.version": version}))
    assert dict(line.split("=") for line in output.splitlines()) == {
        "version": {"0-8": "8-0"}.get(version, version),
        "queue": "300000 Short",
        "transaction": "[a, b][a again, b again]",
        "recover": "[b][b again]",
        "topic": "[own, foreign][foreign]",
        "request": "[answer]",
    }
