"""Apache's gRPC SDKs, each in a process that answers the same commands.

A command is a line: its name, and then `field=value` words. `producer`, `simple` and `push` start a client as the last
`configure` says. A producer commits each transaction that it is asked about. A push consumer fails the bodies that
begin with `bad`, and `pushed` gives what it has been handed since the last time.
"""

import shutil
import sys
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from tests.support.apache_rocketmq import is_isolated
from tests.support.maven import CACHE, compile_driver, java_command, resolve
from tests.support.processes import require_tool, run, wait_until
from tests.support.rocketmq_drivers import Conversation

LANGUAGES = ("python", "java", "node")
JAVA_SDK = "org.apache.rocketmq:rocketmq-client-java:5.0.8"
HERE = Path(__file__).parent
NODE_FOLDER = CACHE.with_name("rocketmq-client-nodejs")


def install():
    """Call it before entering a network namespace."""
    java_classpath()
    with FileLock(f"{NODE_FOLDER}.lock"):
        shutil.copytree(HERE / "node", NODE_FOLDER, dirs_exist_ok=True)
        run(require_tool("npm", "npm"), "install", "--ignore-scripts", "--no-audit", "--no-fund", cwd=NODE_FOLDER)


def java_classpath():
    return compile_driver(resolve(JAVA_SDK), HERE / "Driver.java")


class SdkError(Exception):
    pass


class Received(NamedTuple):
    id: str
    body: str
    tag: str
    keys: str
    group: str
    colour: str
    attempt: str


class Sdk(Conversation):
    def __init__(self, language, **env):
        assert is_isolated(), "the SDKs look up this machine's name and addresses: use a network namespace"
        commands = {
            "python": lambda home: [sys.executable, HERE / "driver.py"],
            "java": lambda home: java_command(java_classpath(), "Driver", properties={"user.home": home}),
            "node": lambda home: ["node", "--no-warnings", NODE_FOLDER / "driver.js"],
        }
        super().__init__(commands[language], {"GRPC_VERBOSITY": "NONE"} | env)
        self.language = language

    def do(self, command, **fields):
        """The lines of the answer, each cut at its bars."""
        answer = self.ask(command, *(f"{name}={value}" for name, value in fields.items()))
        if "ERROR " in answer:
            raise SdkError(answer)
        return [line.split("|") for line in answer.splitlines() if line]

    def send(self, topic, body, **fields):
        """Returns the message's id and its recall handle."""
        return self.do("send", topic=topic, body=body, **fields)[0]

    def receive(self, count, seconds=60, ack=False):
        """At least `count` messages of the simple consumer, which stay invisible for `seconds`."""

        def poll():
            messages = [Received(*each) for each in self.do("receive", seconds=seconds)]
            for each in messages if ack else ():
                self.do("ack", id=each.id)
            return messages

        return _gather(poll, count)

    def pushed(self, count):
        return _gather(lambda: [Received(*each) for each in self.do("pushed")], count)


def _gather(take, count):
    messages = []
    wait_until(lambda: messages.extend(take()) or len(messages) >= count, f"{count} messages")
    return messages
