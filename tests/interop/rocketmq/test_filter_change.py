"""What Apache's Java clients see of a group whose members differ in tags, which only qmesh serves in full."""

import pytest

from tests.support.apache_rocketmq import DRIVERS
from tests.support.processes import run
from tests.support.rocketmq_drivers import CLIENT_VERSIONS, driver_command
from tests.support.server import QmeshProcess


@pytest.mark.timeout(600)
@pytest.mark.parametrize("version", CLIENT_VERSIONS)
def test_a_rolling_change_of_tags_skips_nothing(version, tmp_path):
    with QmeshProcess(off=["amqp"]) as qmesh:
        command = driver_command(
            DRIVERS / "FilterChange.java",
            "rollingChange",
            name_servers=[qmesh.nameserver_address],
            home=tmp_path,
            library=f"client:{version}",
        )
        assert "RESULT rollingChange ok" in run(*command)
        assert "came first" in qmesh.log
