"""Apache Qpid's JMS client, on each version of AMQP that it shares with qmesh."""

from pathlib import Path

import pytest

from tests.support.maven import compile_driver, java_command, resolve
from tests.support.processes import run
from tests.support.server import QmeshProcess


@pytest.fixture(scope="module")
def classpath():
    client = resolve(
        "org.apache.qpid:qpid-client:6.4.0",
        "org.apache.geronimo.specs:geronimo-jms_1.1_spec:1.1.1",
        "org.slf4j:slf4j-nop:1.7.36",
    )
    return compile_driver(client, Path(__file__).with_name("drivers") / "QpidJms.java")


def drive(classpath, broker, version, *steps):
    """With no `version`, the client starts at 0-10 and negotiates."""
    properties = {"qpid.amqp.version": version} if version else {}
    output = run(*java_command(classpath, "QpidJms", broker.amqp_port, f"jms{version}", *steps, properties=properties))
    return dict(line.split("=") for line in output.splitlines())


@pytest.mark.parametrize("version", ["0-8", "0-9", "0-91", "0-10"])
def test_jms(version, classpath, qmesh):
    expected = {
        "queue": "300000 Short",
        "transaction": "[a, b][a again, b again]",
        "recover": "[b][b again]",
        "topic": "[own, foreign][foreign]",
        "request": "[answer]",
        "flood": "true null",
    }
    if version == "0-10":
        expected |= {"durable": "[meanwhile]"}
        expected |= {"browse": "[a, b][a, b]", "select": "[n1, n3][n1 again, n3 again][n0, n2]", "refusals": "true"}
    assert drive(classpath, qmesh, version, *expected) == {"version": {"0-8": "8-0"}.get(version, version)} | expected


def test_the_client_steps_down_and_persistent_messages_survive_a_kill_and_cross_versions(classpath):
    with QmeshProcess(plugin="qmesh-broker", off=["rocketmq"]) as broker:
        assert drive(classpath, broker, "", "leave") == {"version": "0-10"}
        broker.kill()
        command = broker.command
        broker.command = [*command, "--exclude=0-10,0-9-1"]
        broker.start()
        # The timestamp arrives in seconds, as 0-9 has it, and this client takes it for milliseconds.
        assert drive(classpath, broker, "", "collect") == {"version": "0-9", "collect": "jms 7 order 6 false"}
        drive(classpath, broker, "0-8", "leave")
        broker.kill()
        broker.command = command
        broker.start()
        assert drive(classpath, broker, "", "collect") == {"version": "0-10", "collect": "jms0-8 7 order 6 true"}
