import sys

from tests.interop.amqp.drivers import celery_app
from tests.support.processes import ServerProcess


class CeleryWorker(ServerProcess):
    """A prefork worker with one child, and in `app` the client side of its application."""

    def __init__(self, url, mode):
        super().__init__([sys.executable, celery_app.__file__], env={"AMQP_URL": url, "MODE": mode})
        self.name = f"{mode}@localhost"
        self.app = celery_app.make_app(url, mode)

    def wait_until_ready(self):
        self.wait_for_log(f"{self.name} ready.")

    def close(self):
        self.app.close()
        super().close()

    def send(self, task, *arguments, **options):
        return self.app.tasks[task].apply_async(arguments, **options)

    def ping(self):
        return self.app.control.inspect([self.name], timeout=30).ping()

    def notes(self):
        path = self.folder / "notes"
        return path.read_text().splitlines() if path.exists() else []
