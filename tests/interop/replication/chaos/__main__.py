"""python -m tests.interop.replication.chaos [--faults 200] [--seed N] [--logs DIR]"""

import argparse
import collections
import contextlib
import os
import random
import sys
import time
from pathlib import Path

from tests.interop.replication.chaos.faults import MAIN_FAULTS, OTHER_FAULTS, Nodes
from tests.interop.replication.chaos.history import LATE, LIVE, History
from tests.interop.replication.three_machines import HOSTS, OPEN_LISTENERS, leader, wait_for_sync
from tests.support.machines import add_bridge, in_new_namespace
from tests.support.processes import ServerProcess, wait_until
from tests.support.rocketmq_drivers import driver_command

PACKAGE = "tests.interop.replication.chaos"
SOURCE = {"PYTHONPATH": Path(__file__).parents[4]}
READERS = {"pika": (LIVE, LATE), "Celery": (LIVE,), "Java": (LIVE, LATE)}
FAULT_SECONDS = (0.2, 4.0)  # from well within a lease to twice its length


def java_command():
    name_servers = [f"{host}:9876" for host in HOSTS.values()]
    properties = {"com.rocketmq.remoting.client.connect.timeout": 1000}
    return driver_command(
        Path(__file__).with_name("Chaos.java"), name_servers=name_servers, home=".", properties=properties
    )


class Run:
    def __init__(self, site):
        self.site = site
        site.start(OPEN_LISTENERS | SOURCE)
        self.clients = {}

    def start_clients(self):
        wait_for_sync()
        celery = [sys.executable, "-m", f"{PACKAGE}.celery_client"]
        commands = {"pika": [sys.executable, "-m", f"{PACKAGE}.pika_client"], "Celery": [*celery, "send", "."]}
        for name, command in (commands | {"Java": java_command()}).items():
            self.clients[name] = self.site.enter_context(ServerProcess(command, env=SOURCE))
        worker = ServerProcess([*celery, "work", self.clients["Celery"].folder], env=SOURCE)
        self.clients["Celery worker"] = self.site.enter_context(worker)
        self.wait_for_confirms(READERS)

    def text(self, client):
        path = self.clients[client].folder / "history"
        return path.read_text() if path.exists() else ""

    def histories(self):
        return {client: History(self.text(client), readers) for client, readers in READERS.items()}

    def wait_for_confirms(self, clients):
        def has_more(client):
            return self.text(client).count("confirmed") > before[client]

        before = {client: self.text(client).count("confirmed") for client in clients}
        wait_until(lambda: all(map(has_more, clients)), f"confirms for {', '.join(clients)}", interval=0.2)

    def inject(self, count, chance):
        """The main faults come first, and each deposes the leader. Of the rest, a third strike before recovery."""
        faults, began = collections.Counter(), time.monotonic()
        for number in range(1, count + 1):
            if is_opening := number <= len(MAIN_FAULTS):
                fault, seconds = MAIN_FAULTS[number - 1], 0
                wait_for_sync()
            else:
                fault, seconds = chance.choice(MAIN_FAULTS * 3 + OTHER_FAULTS), chance.uniform(*FAULT_SECONDS)
            victim = chance.choice(list(HOSTS))
            if is_opening or chance.random() < 0.6:
                victim = leader() or victim
            print(f"{time.strftime('%T')} {number}: {fault.__name__} {victim}", flush=True)
            with fault(self.site, victim):
                time.sleep(seconds)
                if is_opening:
                    wait_until(lambda old=victim: leader() not in (None, old), "another leader", interval=0.2)
            faults[fault.__name__] += 1
            if is_opening or chance.random() > 1 / 3:
                self.wait_for_confirms(["pika"])
            ended = [name for name, each in (self.site.nodes | self.clients).items() if not each.running]
            assert not ended, f"{ended} ended unasked"
        print(f"{count} faults in {time.monotonic() - began:.0f} s: {dict(faults.most_common())}")

    def violations(self, count, chance):
        """Inject the faults. The histories are checked even if the set doesn't recover from one."""
        found = []
        try:
            self.inject(count, chance)
            wait_for_sync()
            self.wait_for_confirms(READERS)
        except TimeoutError as error:
            found.append(str(error))
        for client in self.clients.values():
            (client.folder / "stop").touch()
        with contextlib.suppress(TimeoutError):
            wait_until(lambda: not self._in_histories(), "the readers to finish", interval=1)
        found += [f"node {name} logged a traceback" for name in HOSTS if "Traceback" in self.logs()[name]]
        return found + self._in_histories()

    def _in_histories(self):
        return [f"{client}: {each}" for client, history in self.histories().items() for each in history.violations()]

    def logs(self):
        nodes = {name: self.site.logs[name] + node.log for name, node in self.site.nodes.items()}
        histories = {f"{client} history": self.text(client) for client in READERS if client in self.clients}
        return nodes | histories | {name: client.log for name, client in self.clients.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--logs", type=Path, help="a folder for the logs and the histories")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not arguments.inside:
        java_command()  # Maven can't be reached from there.
        command = in_new_namespace(sys.executable, "-m", PACKAGE, "--inside", *sys.argv[1:])
        os.execv(command[0], command)
    print("Seed", arguments.seed)
    add_bridge()
    with Nodes() as site:
        run = Run(site)
        try:
            run.start_clients()
            violations = run.violations(arguments.faults, random.Random(arguments.seed))
        finally:
            if arguments.logs:
                arguments.logs.mkdir(parents=True, exist_ok=True)
                for name, log in run.logs().items():
                    (arguments.logs / f"{name}.log").write_text(log)
        for client, history in run.histories().items():
            print(f"{client}: {history}")
    print(*violations or ["No violation."], sep="\n")
    sys.exit(bool(violations))


if __name__ == "__main__":
    main()
