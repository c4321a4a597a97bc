"""Workers in processes of their own, whose handlers write what they did to a file."""

import signal
import sys
from pathlib import Path

from tests.support.processes import PATIENCE, ServerProcess, run

APPLICATION = """
import os, time
from pathlib import Path

from qmesh.events import EventBus

bus = EventBus(os.environ["BUS_URL"], os.environ["BUS_NAME"], retries=1, backoff=0.01)
folder = Path(os.environ["JOURNAL"])
journal = os.open(folder / "journal", os.O_WRONLY | os.O_APPEND | os.O_CREAT)


@bus.handler("job", name="work")
def work(event):
    os.write(journal, f"started {event.actor}\\n".encode())
    while event.data.get("gated") and not (folder / "gate").exists():
        time.sleep(0.01)
    time.sleep(event.data.get("seconds", 0))
    if event.data.get("crashes"):
        os._exit(9)
    if event.data.get("fails"):
        raise ValueError("as asked")
    os.write(journal, f"done {event.actor}\\n".encode())
"""

# Forks, since each start of an interpreter would cost more than all the rest.
SUPERVISOR = f"""
import os, sys
import qmesh.events.backends.redis.backend, qmesh.events.backends.rocketmq.backend, qmesh.service.instance
from jobs import bus

for deaths in range(10):
    if os.fork() == 0:
        bus.drain({PATIENCE})
        sys.exit()
    if os.wait()[1] == 0:
        break
print(deaths)
"""


def twistd(*arguments):
    return [Path(sys.executable).with_name("twistd"), "--nodaemon", "--pidfile=", *arguments]


class Journal:
    def __init__(self, folder):
        self.folder = folder
        self._path = folder / "journal"
        self._path.touch()

    def numbers(self, verb):
        lines = self._path.read_text().split("\n")[:-1]
        return [int(line.split()[1]) for line in lines if line.startswith(verb)]

    def open_gate(self):
        (self.folder / "gate").touch()


class WorkerProcess(ServerProcess):
    """`twistd qmesh-worker` on a module in its current folder. Its handler "work" takes events of type "job"."""

    def __init__(self, url, name, journal, *flags):
        environment = {"BUS_URL": url, "BUS_NAME": name, "JOURNAL": journal.folder}
        super().__init__(twistd("qmesh-worker", *flags, "jobs:bus"), env=environment)
        (self.folder / "jobs.py").write_text(APPLICATION)

    def wait_until_ready(self):
        self.wait_for_log("Worker ready")

    def drain_with_restarts(self):
        """Run the handler without twistd, in a new process after each death, and return how many there were."""
        return int(run(sys.executable, "-c", SUPERVISOR, cwd=self.folder, env=self.env))

    def ask_to_stop(self):
        self._child.send_signal(signal.SIGTERM)
