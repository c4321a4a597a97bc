"""Apache RocketMQ's Java clients, run through small drivers."""

import os
import subprocess
import tempfile
from pathlib import Path

from tests.support.apache_rocketmq import DRIVERS, VERSION
from tests.support.maven import compile_driver, java_command, resolve

CLIENT_VERSIONS = (VERSION, "4.9.8")


def driver_command(source, *arguments, name_servers, home, library=f"client:{VERSION}", properties=None, **jvm):
    """The command line of a driver. A client without `name_servers` would look for one on the internet."""
    classpath = compile_driver(resolve(f"org.apache.rocketmq:rocketmq-{library}"), source, DRIVERS / "Scenario.java")
    surroundings = {
        "rocketmq.namesrv.addr": ";".join(name_servers),
        "com.rocketmq.remoting.client.connect.timeout": 30_000,  # The default is short for a busy machine.
        "rocketmq.home.dir": home,
        "user.home": home,
        "java.io.tmpdir": home,
    }
    return java_command(classpath, source.stem, *arguments, properties=surroundings | (properties or {}), **jvm)


class Conversation:
    """A running driver that answers each line of its input with some lines and then END OF COMMAND."""

    def __init__(self, command_for, env=None):
        """`command_for` takes a temporary home folder."""
        self._home = tempfile.TemporaryDirectory(prefix="qmesh-driver-")
        self.home = Path(self._home.name)
        self._child = subprocess.Popen(
            command_for(self.home),
            env=os.environ | {"HOME": str(self.home)} | (env or {}),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.pid = self._child.pid

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        with self._home, self._child:
            self._child.kill()

    def ask(self, *words):
        print(*words, file=self._child.stdin, flush=True)
        answer = ""
        for line in self._child.stdout:
            if line == "END OF COMMAND\n":
                return answer
            answer += line
        raise ChildProcessError(f"the driver ended at {words}:\n{answer}")


class Console(Conversation):
    """A Java driver of the remoting client."""

    def __init__(self, source, **settings):
        super().__init__(lambda home: driver_command(source, home=home, **settings))
