"""POP, traces and statistics, with Apache's Java client and admin classes. A suite's scenarios run all at once."""

import contextlib
import re

import pytest

from tests.support.apache_rocketmq import DRIVERS, VERSION
from tests.support.processes import ServerProcess
from tests.support.rocketmq_drivers import driver_command


@pytest.mark.timeout(600)
@pytest.mark.parametrize("suite", ["Popping", "Operating"])
def test_scenarios(server, suite):
    java = DRIVERS / f"{suite}.java"
    scenarios = re.findall(r"^    public void (\w+)\(\)", java.read_text(), re.MULTILINE)
    names = [name for name in scenarios if server.kind == "qmesh" or not name.startswith("qmesh")]
    with contextlib.closing(ServerProcess()) as driver:
        driver.command = driver_command(
            java,
            *names,
            name_servers=[server.name_server],
            home=driver.folder,
            library=f"tools:{VERSION}",
            properties={"rocketmq.client.rebalance.waitInterval": 1000},
        )
        driver.launch()
        driver.wait(400)
        assert dict(re.findall(r"RESULT (\w+) (.*)\n", driver.log)) == dict.fromkeys(names, "ok"), driver.log
