"""The usual clients of Node, Go and Java. Each driver prints what it saw, and is judged here."""

import shutil
from pathlib import Path

from tests.support import maven
from tests.support.processes import PATIENCE, require_tool, run

DRIVERS = Path(__file__).with_name("drivers")


def test_amqplib(broker, tmp_path):
    folder = shutil.copytree(DRIVERS / "node", tmp_path / "node")
    run(require_tool("npm", "npm"), "install", "--ignore-scripts", "--no-audit", "--no-fund", cwd=folder)
    assert run("node", "work.js", broker.amqp_url, cwd=folder, timeout=PATIENCE).splitlines() == [
        "in order: 1000",
        "returned: 312 lost",
        "dead letter: expired node.brief 1",
        'by headers: 300000 {"list":[1.5,true,null]}',
        "cancelled: true",
        "refused: 406",
    ]


def test_amqp091_go(broker, tmp_path):
    folder = shutil.copytree(DRIVERS / "go", tmp_path / "go")
    run(require_tool("go", "Go"), "build", "-mod=mod", "-o", "work", cwd=folder)
    assert run(folder / "work", broker.amqp_url, timeout=PATIENCE).splitlines() == [
        "in order: 1000",
        "returned: 312 lost",
        "confirmed: true false",
        "requeued: true go.eu.paid int16",
        "refused: 404",
    ]


def test_java_client(broker):
    client = maven.resolve("com.rabbitmq:amqp-client:5.21.0", "org.slf4j:slf4j-nop:1.7.36")
    driver = maven.compile_driver(client, DRIVERS / "Work.java")
    assert run(*maven.java_command(driver, "Work", broker.amqp_url), timeout=PATIENCE).splitlines() == [
        "in order: 1000",
        "returned: 312 lost",
        "transaction: committed, 0 more",
        "reply: HELLO",
        "refused: 403",
    ]
