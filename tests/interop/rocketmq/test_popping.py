"""POP with Apache's Java client and `mqadmin setConsumeMode`. As in `test_clients`, the scenarios run all at once."""

import contextlib
import re

import pytest

from tests.support.apache_rocketmq import DRIVERS, VERSION
from tests.support.processes import ServerProcess
from tests.support.rocketmq_drivers import driver_command

JAVA = DRIVERS / "Popping.java"
SCENARIOS = re.findall(r"^    public void (\w+)\(\)", JAVA.read_text(), re.MULTILINE)


@pytest.mark.timeout(600)
def test_scenarios(server):
    names = [name for name in SCENARIOS if server.kind == "qmesh" or not name.startswith("qmesh")]
    with contextlib.closing(ServerProcess()) as driver:
        driver.command = driver_command(
            JAVA,
            *names,
            name_servers=[server.name_server],
            home=driver.folder,
            library=f"tools:{VERSION}",
            properties={"rocketmq.client.rebalance.waitInterval": 1000},
        )
        driver.launch()
        driver.wait(400)
        assert dict(re.findall(r"RESULT (\w+) (.*)\n", driver.log)) == dict.fromkeys(names, "ok"), driver.log
