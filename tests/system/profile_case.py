"""Test profiles: where the broker runs, where it stores, and which version it speaks.

Each file in profiles/ overrides default.toml. QMESH_TEST_PROFILE names the one to run, or is `all`.
"""

import atexit
import functools
import os
import signal
import tomllib
from pathlib import Path

from qmesh import BrokerInstance, BrokerOptions, VmBroker
from qmesh.service.options import SETTINGS
from qmesh.testing import TestCase
from tests.client.amqp.contract import AmqpCase
from tests.support.processes import LOOPBACK, free_port
from tests.support.server import QmeshProcess

FOLDER = Path(__file__).with_name("profiles")
PROFILES = sorted(path.stem for path in FOLDER.glob("*-*.toml"))
VARIABLE = "QMESH_TEST_PROFILE"
DEFAULT = "vm-0-10"


def chosen_profiles(environment=os.environ):
    name = environment.get(VARIABLE) or DEFAULT
    if name not in (*PROFILES, "all"):
        raise ValueError(f"{VARIABLE} is {name!r}: use all, or one of {', '.join(PROFILES)}")
    return PROFILES if name == "all" else [name]


def load_profile(name):
    default, own = (tomllib.loads((FOLDER / f"{stem}.toml").read_text()) for stem in ("default", name))
    return default | own | {table: default[table] | own.get(table, {}) for table in ("broker", "client")}


class ExternalBroker(QmeshProcess):
    """A `BrokerInstance` under twistd."""

    def __init__(self, settings):
        flags = [
            f"{SETTINGS[name].flag}={','.join(value) if isinstance(value, list) else value}"
            for name, value in settings.items()
        ]
        super().__init__(*flags, plugin="qmesh-broker", off=["rocketmq"])

    def die_during(self, action):
        """Frozen first, so that it answers nothing of what `action` sends."""
        os.kill(self.pid, signal.SIGSTOP)
        os.waitpid(self.pid, os.WUNTRACED)  # Its other threads run on until the main one has taken the signal.
        try:
            return action()
        finally:
            self.kill()


class EmbeddedBroker:
    """A `BrokerInstance` in this process, on a port. A client holds a vm:// broker up, so that could not be killed."""

    def __init__(self, settings):
        self.amqp_port = free_port()
        self._instance = BrokerInstance(BrokerOptions(**settings, amqp=f"{LOOPBACK}:{self.amqp_port}"))
        self.close = self._instance.stop

    def start(self):
        self._instance.start()
        return self

    def die_during(self, action):
        self._instance.stop()
        return action()


class ProfileCase(AmqpCase, TestCase):
    """Runs the broker of the profile `profile_name` at `url`. A class's tests share an external one."""

    profile_name = DEFAULT
    _external = None

    def setUp(self):
        self.profile = load_profile(self.profile_name)
        self.version, self.client = self.profile["version"], self.profile["client"]
        if self.profile["run"] == "vm":
            broker = VmBroker(f"vm://{self.name()}", **self.profile["broker"]).start()
            self.addCleanup(broker.stop)
            self.url = broker.url
        else:
            self.url = self.broker_on_a_port.amqp_url

    @classmethod
    def tearDownClass(cls):
        """Only pytest calls this. Under trial the process ends at exit."""
        if cls._external is not None:
            cls._external.close()
            cls._external = None

    @functools.cached_property
    def broker_on_a_port(self):
        """A test may kill it."""
        if self.profile["run"] == "vm":
            return self.start_another_broker()
        if self._external is None:
            type(self)._external = ExternalBroker(self.profile["broker"])
            atexit.register(self._external.close)
        return self._external if self._external.running else self._external.start()

    def start_another_broker(self):
        broker = (EmbeddedBroker if self.profile["run"] == "vm" else ExternalBroker)(self.profile["broker"])
        self.addCleanup(broker.close)
        return broker.start()

    def url_of(self, *brokers):
        return "amqp://" + ",".join(f"{LOOPBACK}:{broker.amqp_port}" for broker in brokers)


def for_each_profile(suite):
    """A test case for each chosen profile, by name, to put in the globals of `suite`'s module."""
    names = {f"{name.title().replace('-', '_')}_Tests": name for name in chosen_profiles()}
    return {
        title: type(title, (suite, ProfileCase), {"profile_name": name, "__module__": suite.__module__})
        for title, name in names.items()
    }
