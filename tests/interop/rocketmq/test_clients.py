"""Apache's Java and Go clients. The scenarios mostly wait, so all run at once, and each test reads one's result."""

import contextlib
import re

import pytest

from tests.support.apache_rocketmq import DRIVERS
from tests.support.processes import ServerProcess, require_tool, run
from tests.support.rocketmq_drivers import CLIENT_VERSIONS, driver_command

JAVA, GO = DRIVERS / "Scenarios.java", DRIVERS / "go" / "main.go"
JAVA_SCENARIOS = re.findall(r"^    public void (\w+)\(\)", JAVA.read_text(), re.MULTILINE)
NEW, OLD = CLIENT_VERSIONS

# Client: its version, system properties and scenarios.
JAVA_CLIENTS = {
    "java-5": (NEW, {}, JAVA_SCENARIOS),
    # The 4.9 client has no call for timers, but the property that the scenario sets works from it too.
    "java-4.9": (OLD, {}, JAVA_SCENARIOS),
    "java-5-binary-headers": (
        NEW,
        {"rocketmq.serialize.type": "ROCKETMQ"},
        ["syncSendKeepsEveryField", "batchSend", "requestAndReply", "transactions"],
    ),
    "java-5-rebalancing-only-on-notice": (
        NEW,
        {"rocketmq.client.rebalance.waitInterval": 3_600_000},
        ["membersShareQueuesAndTakeOver"],
    ),
}
SCENARIOS = {client: names for client, (_, _, names) in JAVA_CLIENTS.items()}
SCENARIOS["go"] = re.findall(r'^\t"(\w+)": func', GO.read_text(), re.MULTILINE)


@pytest.fixture(scope="module")
def go_driver(tmp_path_factory):
    program = tmp_path_factory.mktemp("go") / "scenarios"
    run(require_tool("go", "golang"), "build", "-buildvcs=false", "-o", program, cwd=GO.parent)
    return program


@pytest.fixture(scope="module")
def drivers(server, go_driver):
    with contextlib.ExitStack() as stack:
        drivers = {client: stack.enter_context(contextlib.closing(ServerProcess())) for client in SCENARIOS}
        for client, (version, properties, names) in JAVA_CLIENTS.items():
            drivers[client].command = driver_command(
                JAVA,
                *names,
                name_servers=[server.name_server],
                home=drivers[client].folder,
                library=f"client:{version}",
                properties=properties,
            )
        drivers["go"].command = [go_driver, server.name_server, server.broker, *SCENARIOS["go"]]
        drivers["go"].env = {"HOME": drivers["go"].folder}
        for driver in drivers.values():
            driver.launch()
        yield drivers


@pytest.mark.timeout(900)
@pytest.mark.parametrize(("client", "name"), [(client, name) for client, names in SCENARIOS.items() for name in names])
def test_scenario(drivers, client, name):
    driver = drivers[client]
    result = driver.wait_for(lambda: re.search(f"RESULT {name} (.*)\n", driver.log), f"a result of {name}", 400)
    assert result[1] == "ok", driver.log
