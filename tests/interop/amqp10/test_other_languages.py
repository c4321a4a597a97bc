"""The usual clients of Go and Java. Each driver prints what it saw, and is judged here."""

import shutil
from pathlib import Path

from tests.support import maven
from tests.support.processes import LOOPBACK, PATIENCE, require_tool, run

HERE = Path(__file__).parent


def test_go_amqp(qmesh, tmp_path):
    folder = shutil.copytree(HERE / "go", tmp_path / "go")
    run(require_tool("go", "Go"), "build", "-mod=mod", "-o", "work", cwd=folder)
    assert run(folder / "work", qmesh.amqp_url, timeout=PATIENCE).splitlines() == [
        "in order: 5000",
        "outcomes: a0 a0 a1 b0 c0, then a d",
        "drain: 1 2, then 3 4 5, then 6",
        "/exchange/amq.topic/go.a /exchanges/amq.topic/go.b /topic/go.c go.q /queue/go.q /queues/go.q /amq/queue/go.q"
        " arrived",
        "large, to a dynamic node, after idling: true",
        "refused: true",
    ]


def test_protonj2(qmesh):
    client = maven.resolve("org.apache.qpid:protonj2-client:1.5.0", "org.slf4j:slf4j-nop:2.0.17")
    driver = maven.compile_driver(client, HERE / "Work.java")
    assert run(*maven.java_command(driver, "Work", LOOPBACK, qmesh.amqp_port), timeout=PATIENCE).splitlines() == [
        "in order: 3000",
        "outcomes: a0 a0 a1 b0, then 0 left",
        "large: true",
        "dynamic: reply",
        "refused: true",
    ]
