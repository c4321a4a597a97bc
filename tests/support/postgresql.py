"""Debian's PostgreSQL on loopback, with its files in a temporary folder."""

import glob
import itertools
import os
import shutil
import signal

import psycopg

from tests.support.processes import LOOPBACK, ServerProcess, free_port, require_tool, run


class PostgreSQL(ServerProcess):
    """Trusts the user `postgres`, and opens no Unix socket."""

    def __init__(self):
        self.port = free_port()
        self._numbers = itertools.count()
        folder = max(glob.glob("/usr/lib/postgresql/*/bin"), default="")
        initdb, postgres = (require_tool(os.path.join(folder, name), "postgresql") for name in ("initdb", "postgres"))
        is_root = os.getuid() == 0  # It refuses to run as root.
        user = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"] if is_root else []
        super().__init__([*user, postgres, "-D", "data", "-h", LOOPBACK, "-p", self.port, "-k", "", "-c", "fsync=off"])
        if is_root:
            shutil.chown(self.folder, "nobody")
        run(*user, initdb, "-D", "data", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-sync", cwd=self.folder)

    def wait_until_ready(self):
        self.wait_for_log("ready to accept connections")

    def create_database(self):
        """The SQLAlchemy URL of a new, empty database."""
        name = f"test{next(self._numbers)}"
        with psycopg.connect(host=LOOPBACK, port=self.port, user="postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"postgresql+psycopg://postgres@{LOOPBACK}:{self.port}/{name}"

    def close(self):
        if self.running:  # Its children are in sessions of their own, and its shared memory would outlast a kill.
            os.kill(self.pid, signal.SIGQUIT)
            self.wait()
        super().close()
